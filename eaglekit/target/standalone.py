"""A small model of its own as the drafter. It is loaded and run as a target is, but its own code never runs."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from eaglekit.drafters.alternatives import Standalone
from eaglekit.drafters.proposer import Choose, DraftCache, DraftStep, Nodes, Observed, Proposer, ProposerSpec, State
from eaglekit.drafters.spec.cost import draft_model_cost
from eaglekit.drafters.spec.drafter import FINAL
from eaglekit.drafters.spec.footprint import model_footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import Code, EaglekitError
from eaglekit.nn.device import Placement
from eaglekit.prompts.conversation import Conversation
from eaglekit.target.attention import attending_by
from eaglekit.target.check.difference import Found, difference
from eaglekit.target.check.reference import Reference
from eaglekit.target.check.sample import Differs
from eaglekit.target.encode.encoder import Request
from eaglekit.target.load.build import load_config, load_model, refuse_unless_causal
from eaglekit.target.load.files import target_files
from eaglekit.target.logged.passes import text_passes
from eaglekit.target.model import TargetModel


class StandaloneModel(Proposer):
    """Slot t holds token t here, and its state is only the token after that, which `propose` reads first.

    One that `skips_first` has token t + 1 in slot t, as an EAGLE drafter has, and never sees token 0."""

    def __init__(
        self, spec: ProposerSpec, model: Target, placement: Placement, cache_dtype: str | None, *, skips_first: bool
    ) -> None:
        self._skips_first = skips_first
        self._links = tempfile.TemporaryDirectory(prefix="eaglekit-draft-")
        folder = target_files(model).link_into(Path(self._links.name), with_weights=True)
        config = load_config(model, folder, trusted=False)
        refuse_unless_causal(model, config)
        loaded = load_model(model, folder, config=config, placement=placement, trusted=False)
        self._model = TargetModel(loaded, model, placement, is_read_once=True, cache_dtype=cache_dtype)
        self._checked_tokens = 0
        self.spec = spec
        self.patterns = self._model.patterns
        self.token_ids = self.head_rows = placement.arange(model.vocab_size)

    def _check(self, sequences: Sequence[Sequence[int]], states: Mapping[int, Tensor]) -> None:
        """Hold the longest against transformers' own pass, if it is longer than any before."""
        member, tokens = max(enumerate(sequences), key=lambda each: len(each[1]))
        if len(tokens) <= self._checked_tokens:
            return
        reference = Reference(self._model, Request(Conversation(0, "", (), ()), 0, tuple(tokens)), (), (FINAL,))
        if said := difference(reference, Found(states[member][None].cpu())):
            message = f"The draft model {self._model.target.name} differs from transformers' own forward pass: {said}."
            raise Differs(message, "Measure it in a server.")
        self._checked_tokens = len(tokens)

    def read(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """The final state at each token, one sequence after another. Any family can do this, and it needs no cache."""
        model = self._model
        states: dict[int, Tensor] = {}
        sequences = [tokens[self._skips_first :] for tokens in sequences]
        with model.capturing(()), model.attending(ours=model.has_static_cache):
            for each in text_passes(sequences, model, shares=model.has_static_cache):
                final = model.read_whole(each.inputs, each.spans)[FINAL].flatten(0, 1)
                model.check_finite(final)
                states |= {member: final[span.places] for member, span in zip(each.members, each.spans, strict=True)}
        self._check(sequences, states)
        ordered = (states[member] for member in range(len(sequences)))
        return torch.cat([functional.pad(each, (0, 0, int(self._skips_first), 0)) for each in ordered])

    def _forward(self, tokens: Tensor, step: DraftStep) -> Tensor:
        if not self.patterns:
            message = f"eaglekit can only replay this {self._model.target.model_type} draft model, without a grammar."
            raise EaglekitError(Code.UNSUPPORTED, message, "Leave out --live, or name the newest release.")
        with attending_by(step.attend):
            return self._model.forward(tokens, step.positions, segments=(), layer_ids=())[0]

    def observe(self, observed: Observed, step: DraftStep) -> State:
        outputs = self._forward(observed.following if self._skips_first else observed.tokens, step)
        kept = outputs if self._skips_first else observed.following[:, None]
        kept = kept if step.wanted is None else kept[step.wanted]
        return State(kept, kept)

    def propose(self, state: State, k: int, choose: Choose, cache: DraftCache) -> None:
        outputs, unread = state.outputs, int(not self._skips_first)
        if unread:
            outputs = self._forward(outputs.flatten(), cache.extend(1, Nodes(outputs)))
        for level in range(k):
            nodes = choose(level, outputs)
            if nodes is None or level + 1 == k:
                return
            outputs = self._forward(nodes.tokens.flatten(), cache.extend(level + 1 + unread, nodes))

    def logits(self, outputs: Tensor) -> Tensor:
        return self._model.logits(outputs)


def standalone_spec(standalone: Standalone, cache_dtype: str | None, *, skips_first: bool) -> ProposerSpec:
    spec: ProposerSpec = ProposerSpec(
        load=lambda placement: StandaloneModel(spec, standalone.model, placement, cache_dtype, skips_first=skips_first),
        cost=draft_model_cost(standalone.model),
        footprint=model_footprint(standalone.model),
    )
    return spec
