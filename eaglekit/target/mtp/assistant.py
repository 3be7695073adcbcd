"""Gemma 4's assistant as a proposer. Every draft of a round lies at its slot's position, and sees the same keys.

Those are worked out again from the inputs of two of the target's layers, so a trace holds only hidden states."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from eaglekit.drafters.mtp.assistant import Assistant, assistant_layer_ids, lending_layers, lent_tensors
from eaglekit.drafters.mtp.maths import AssistantMaths
from eaglekit.drafters.proposer import (
    Choose,
    DraftCache,
    DraftStep,
    Observed,
    Proposer,
    ProposerSpec,
    State,
    propose_chain,
)
from eaglekit.drafters.spec.cost import draft_model_cost
from eaglekit.drafters.spec.footprint import assistant_footprint
from eaglekit.drafters.spec.target import GENERATION, Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import optional_object
from eaglekit.io.formats.torch import to_torch
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.nn.cache_dtype import rounded
from eaglekit.nn.device import Placement
from eaglekit.nn.mixing import Seen, softmax_mix
from eaglekit.target.attention import ATTENTION, register_attention
from eaglekit.target.load.build import empty_model, load_config, load_model
from eaglekit.target.load.residency import Weights, move_loaded
from eaglekit.target.model import language_model, scaled_logits
from eaglekit.target.mtp.attention import Drafting
from eaglekit.target.mtp.weights import stored_linear, stored_norm


class _LentKeys:
    """The part of one of the target's layers that makes its keys and values."""

    def __init__(self, target: Target, text: Any, layer: int, placement: Placement) -> None:
        stored = fold_quantized(lent_tensors(target), target.quantization)
        if not (
            home := next((name.partition("input_layernorm")[0] for name in stored if f".{layer}.input" in name), "")
        ):
            message = f"The weights that make the keys of layer {layer} of {target.name} are not at hand."
            raise EaglekitError(Code.TRACE_MISMATCH, message, "Record the trace with this assistant as the drafter.")
        own = text.layers[layer]
        self._attention, self._rotary = own.self_attn, type(text.rotary_emb)(text.config).to(placement.device)
        self._input_norm = stored_norm(own.input_layernorm, stored, f"{home}input_layernorm.", placement)
        self._key_norm = stored_norm(own.self_attn.k_norm, stored, f"{home}self_attn.k_norm.", placement)
        self._projections = [
            stored_linear(stored, f"{home}self_attn.{name}.", tuple(linear.weight.shape), target, placement)
            for name in ("k_proj", "v_proj")
            if (linear := getattr(own.self_attn, name))  # without the second, values are made from the keys
        ]

    def __call__(self, states: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [1, kv heads, T, d]."""
        attention, normed = self._attention, self._input_norm(states[None])
        projected = [linear(normed).unflatten(-1, (-1, attention.head_dim)) for linear in self._projections]
        rotate = sys.modules[type(attention).__module__].apply_rotary_pos_emb
        rotation = self._rotary(states, positions[None], attention.layer_type)
        keys = rotate(self._key_norm(projected[0]), *rotation, unsqueeze_dim=2)
        return keys.transpose(1, 2), attention.v_norm(projected[-1]).transpose(1, 2)


@dataclass(slots=True)
class _BorrowingAttention:
    layer: int
    window: int | None
    cache_dtype: str | None
    drafting: Drafting | None = None

    def _mix(self, queries: Tensor, seen: Seen, *, level: int) -> Tensor:
        behind_slot = seen.distance - level
        visible = seen.visible & (behind_slot >= 0) & (behind_slot < (self.window or sys.maxsize))
        return softmax_mix(queries, seen.keys, seen.values, visible[:, None])

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, options: Mapping[str, Any]) -> Tensor:
        assert self.drafting
        step, mix = self.drafting.step, partial(self._mix, level=self.drafting.level)
        keys, values = rounded(keys, self.cache_dtype), rounded(values, self.cache_dtype)
        return step.mix(self.layer, queries.float() * options["scaling"], keys, values, mix)


def _load(model: Target, placement: Placement) -> Any:
    for file in model.weight_files() if model.source else ():
        assert model.source
        model.source.fetch(file)
    config = load_config(model, Path(), trusted=False)
    loaded = load_model(model, Path(), config=config, placement=placement, trusted=False)
    loaded.model.embed_tokens = nn.Identity()  # it is only the output layer
    loaded.model.config._attn_implementation = ATTENTION
    register_attention()
    move_loaded(loaded, placement.device)
    weights = Weights(loaded)
    weights.device = placement.device
    weights.load(for_good=True)
    return loaded


class AssistantModel(Proposer):
    def __init__(
        self,
        spec: ProposerSpec,
        model: Target,
        target: Target,
        placement: Placement,
        cache_dtype: str | None,
        maths: AssistantMaths,
    ) -> None:
        self._model, self._placement = _load(model, placement), placement
        text = language_model(empty_model(target, load_config(target, Path(), trusted=False), trusted=False), target)
        self._lent = {kind: _LentKeys(target, text, layer, placement) for kind, layer in lending_layers(target).items()}
        self._embedding = to_torch(target.require("embedding")).to(placement.device)
        self._attentions = []
        for index, layer in enumerate(self._model.model.layers):
            self._attentions.append(_BorrowingAttention(index, layer.self_attn.sliding_window, cache_dtype))
            layer.self_attn.eaglekit_layer = self._attentions[-1]
        generation = Fields(
            (optional_object(model.source, GENERATION) if model.source and maths.suppresses_tokens else None) or {}
        )
        suppressed = [token for token in generation.integers("suppress_tokens") or () if 0 <= token < model.vocab_size]
        self._suppressed = placement.integers(suppressed)
        self._key_shapes: dict[str, tuple[int, int]] = {}
        self._lag = int(maths.lags)
        self.spec = spec
        self.token_ids = self.head_rows = placement.arange(target.vocab_size)

    def _step(self, tokens: Tensor, hidden: Tensor, lent: Mapping[str, Any], drafting: Drafting) -> State:
        for attention in self._attentions:
            attention.drafting = drafting
        embeds = self._embedding[tokens].to(hidden.dtype) * hidden.new_full((), hidden.shape[-1] ** 0.5)
        outputs = self._model.model(
            inputs_embeds=self._model.pre_projection(torch.cat([embeds, hidden], dim=-1))[None],
            position_ids=drafting.step.positions[None] - drafting.level - self._lag,
            attention_mask=dict.fromkeys(lent),
            shared_kv_states=lent,
            use_cache=False,
        )[0][0]
        return State(outputs, self._model.post_projection(outputs))

    def observe(self, observed: Observed, step: DraftStep) -> State:
        final, *inputs = observed.hidden_states.unbind(1)
        lent = {kind: keys(own, step.positions) for (kind, keys), own in zip(self._lent.items(), inputs, strict=True)}
        self._key_shapes = {kind: (keys.shape[1], keys.shape[3]) for kind, (keys, _) in lent.items()}
        state = self._step(observed.following, final, lent, Drafting(step, 0))
        return state if step.wanted is None else state.select(step.wanted)

    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        def advance(tokens: Tensor, hidden: Tensor, step: DraftStep, level: int) -> State:
            shapes = self._key_shapes.items()  # of stand-ins: nothing attends to a draft
            unseen = {kind: (hidden.new_zeros(1, heads, len(hidden), size),) * 2 for kind, (heads, size) in shapes}
            return self._step(tokens, hidden, unseen, Drafting(step, level))

        propose_chain(state, k, choose, cache, advance)

    def logits(self, outputs: Tensor) -> Tensor:
        """With ordered embeddings, only the tokens of the likeliest clusters can be drafted."""
        logits = scaled_logits(self._model.lm_head(outputs), self._model.model.config)
        if masked := self._model.masked_embedding:
            clusters = masked.centroids(outputs).topk(masked.centroid_intermediate_top_k).indices
            tokens = masked.token_ordering.long().view(masked.num_centroids, -1)[clusters].flatten(1)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens, logits.gather(1, tokens))
        return logits.index_fill(1, self._suppressed, -torch.inf)


def assistant_spec(
    assistant: Assistant, target: Target, cache_dtype: str | None, maths: AssistantMaths
) -> ProposerSpec:
    if target.adapter:
        message = "An assistant reads the target's keys, which eaglekit cannot work out under an adapter."
        raise EaglekitError(Code.UNSUPPORTED, message, "Merge the adapter into its base model.")
    spec: ProposerSpec = ProposerSpec(
        load=lambda placement: AssistantModel(spec, assistant.model, target, placement, cache_dtype, maths),
        layer_ids=assistant_layer_ids(target),
        cost=draft_model_cost(assistant.model),
        footprint=assistant_footprint(assistant.model, target),
    )
    return spec
