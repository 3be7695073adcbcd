"""What the search varies, one thing at a time. A coordinate gives the rivals of a hypothesis."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, permutations
from typing import Any

from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS
from eaglekit.drafters.dflash.checks import check_mask_token
from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.io.text import Json
from eaglekit.measure.diagnosis.hypotheses import Hypotheses, Hypothesis, without
from eaglekit.nn.patterns import with_causality
from eaglekit.nn.rope import DEFAULT_THETA, LLAMA3_SCALING, Rope, read_rope

Coordinate = Callable[[Hypothesis], list[Hypothesis]]

_THETAS = (1e2, 1e3, 5e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6, 1e7, 1e8)
_MOST_ORDERS = 24
_NEAR = 2  # layers, or tokens
_MASKS_IN_A_RUN = 32
_MOST_RUNS = 6


def _choices(name: str, values: Sequence[Any]) -> Coordinate:
    """Each value, and the drafter's own."""

    def rivals(hypothesis: Hypothesis) -> list[Hypothesis]:
        own = without(hypothesis, name)
        every: list[Hypothesis] = [own, *(own | {name: value} for value in values)]
        return [other for other in every if other != hypothesis]

    return rivals


def _moved(aux_layers: Sequence[int], index: int, layer_id: int) -> list[int]:
    """If another of fc's inputs reads that layer already, the two change places."""
    moved = [aux_layers[index] if aux_layer == layer_id else aux_layer for aux_layer in aux_layers]
    moved[index] = layer_id
    return moved


def _switched_norms(drafter: Drafter) -> dict[str, bool]:
    """For each option that adds norms and is on, whether the files hold its first."""
    is_held: dict[str, bool] = {}
    for weight in drafter.expected.values():
        if weight.is_switched_norm and weight.option:
            is_held.setdefault(weight.option, weight.name in drafter.weights)
    return is_held


@dataclass(frozen=True, slots=True)
class Coordinates:
    hypotheses: Hypotheses
    layer_ids: Sequence[int]  # those in the trace

    @property
    def _drafter(self) -> Drafter:
        return self.hypotheses.trained.drafter

    @property
    def _target_rope(self) -> Rope:
        target = self.hypotheses.target
        rope, _ = read_rope(target.text, target.context_length or self._drafter.context_length)
        return rope

    @property
    def _default_aux_layers(self) -> tuple[int, ...]:
        return self._drafter.method.default_aux_layers(self.hypotheses.target)

    def _with_aux_layers(self, hypothesis: Hypothesis, candidates: Iterable[Sequence[int]]) -> list[Hypothesis]:
        current = self.hypotheses.aux_layers(hypothesis)
        own = without(hypothesis, "taps")
        rivals: list[Hypothesis] = []
        for aux_layers in dict.fromkeys(map(tuple, candidates)):
            can_run = len(set(aux_layers) & set(self.layer_ids)) == len(aux_layers) == len(current)
            if can_run and aux_layers != current:
                rivals.append(own if aux_layers == self._drafter.method.aux_layers else own | {"taps": aux_layers})
        return rivals

    def _all_aux_layers(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """The mistakes that move every auxiliary layer: another convention, another order, or the default."""
        aux_layers = self.hypotheses.aux_layers(hypothesis)
        shifted = [[aux_layer + shift for aux_layer in aux_layers] for shift in (-2, -1, 1, 2)]
        orders = islice(permutations(aux_layers), _MOST_ORDERS)
        usual = [self._default_aux_layers, self._drafter.method.aux_layers]
        return self._with_aux_layers(hypothesis, [*shifted, *orders, *usual])

    def _one_aux_layer(self, hypothesis: Hypothesis, *, index: int, distance: float = math.inf) -> list[Hypothesis]:
        aux_layers = self.hypotheses.aux_layers(hypothesis)
        within = [
            layer_id for layer_id in self.layer_ids if layer_id >= 0 and abs(layer_id - aux_layers[index]) <= distance
        ]
        return self._with_aux_layers(hypothesis, [_moved(aux_layers, index, layer_id) for layer_id in within])

    def near_aux_layers(self, hypothesis: Hypothesis) -> list[Coordinate]:
        """None unless the hypothesis changes the auxiliary layers."""
        return [
            partial(self._one_aux_layer, index=index, distance=_NEAR)
            for index in range(len(hypothesis.get("taps", ())))
        ]

    def usual_aux_layers(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """In place of changed auxiliary layers, the default and the stated ones, in the same order."""
        aux_layers = hypothesis.get("taps", ())
        ranks = [sorted(aux_layers).index(aux_layer) for aux_layer in aux_layers]
        usual = (self._default_aux_layers, sorted(self._drafter.method.aux_layers))
        return self._with_aux_layers(
            hypothesis, [[ids[rank] for rank in ranks] for ids in usual if len(ids) == len(aux_layers) > 0]
        )

    def usual_thetas(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """In place of a changed base, the ones that trainers mostly use."""
        if "rope_theta" not in hypothesis:
            return []
        return [{**hypothesis, "rope_theta": theta} for theta in (max(self._target_rope.theta, 1), DEFAULT_THETA)]

    def _rope_thetas(self) -> Coordinate:
        thetas = {*_THETAS, max(self._target_rope.theta, 1)} - {self._drafter.attention.rope.theta}
        return _choices("rope_theta", sorted(thetas))

    def _rope_scalings(self) -> Coordinate:
        ours, theirs = self._drafter.attention.rope, self._target_rope
        scalings: list[Json] = []
        if theirs.scaling and theirs.kind in ("linear", "dynamic", "yarn", "llama3"):
            scalings.append(dict(theirs.scaling))
        if ours.scaling:
            scalings.append({"rope_type": "default"})
        scalings += [{"rope_type": "linear", "factor": factor} for factor in (2.0, 4.0, 8.0)]
        context_length = self._drafter.context_length
        scalings.append({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": context_length})
        scalings.append({"rope_type": "llama3", "factor": 8.0, **LLAMA3_SCALING})
        return _choices("rope_scaling", [scaling for scaling in scalings if scaling != ours.scaling])

    def _vocab_weights(self, *, keep_head: bool) -> Iterator[Coordinate]:
        if self._drafter.hidden_size != self.hypotheses.target.hidden_size:
            return
        for which, name in VOCAB_WEIGHTS.items():
            if name in self._drafter.weights and not (keep_head and which == "head"):
                yield _choices(which, ["target"])

    def _causalities(self) -> Coordinate:
        patterns = self._drafter.attention.patterns
        distinct = {with_causality(patterns, causal): causal for causal in ("sliding", True, False)}
        return _choices("causal", [causal for each, causal in distinct.items() if each != patterns])

    @property
    def has_valid_mask(self) -> bool:
        return not any(check_mask_token(self._drafter, self.hypotheses.target))

    def mask_tokens(self) -> Coordinate:
        """Trainers take a special token, or the first id that the tokenizer leaves unused. Those lie at the start of
        the vocabulary, or from the target's special tokens on."""
        target, stated = self.hypotheses.target, self._drafter.options["mask_token_id"]
        special = [target.text.values.get(f"{name}_token_id") for name in ("bos", "eos", "pad")]
        listed = [token for each in special for token in (each if isinstance(each, list) else [each])]
        starts = [0, target.vocab_size - _MASKS_IN_A_RUN, *(token for token in listed if type(token) is int)]
        tokens = {token for start in starts[:_MOST_RUNS] for token in range(start, start + _MASKS_IN_A_RUN)}
        for near in (stated or 0, target.token_count() or 0):
            tokens.update(range(near - _NEAR, near + _NEAR + 1))
        return _choices(
            "mask_token_id", [token for token in sorted(tokens - {stated}) if 0 <= token < target.vocab_size]
        )

    def token_map(self) -> Coordinate:
        return _choices("token_map", list(self.hypotheses.token_maps))

    def without_missing_norms(self) -> Hypothesis:
        return {option: False for option, is_held in _switched_norms(self._drafter).items() if not is_held}

    def in_order(self, *, keep_head: bool) -> Iterator[Coordinate]:
        """The gross faults first, since they hide the fine ones."""
        method = self._drafter.method
        flags = [_choices(flag, [not method.flags[flag]]) for flag in method.searched_flags()]
        yield from self._vocab_weights(keep_head=keep_head)
        if not method.num_aux_layers and method.fc_inputs == 2:
            yield _choices("fc_order", [(1, 0)])
        for option, is_held in _switched_norms(self._drafter).items():
            if is_held:  # it needs its weight, so it can only be switched off
                yield _choices(option, [False])
        if isinstance(method, DFlash):
            yield flags.pop(0)  # the anchor's row
            yield self.mask_tokens()
            yield self._causalities()
        if method.num_aux_layers:
            yield self._all_aux_layers
        yield from flags[:1]
        for index in reversed(range(method.num_aux_layers)):
            yield partial(self._one_aux_layer, index=index)
        yield from flags[1:]
        yield self._rope_thetas()
        yield self._rope_scalings()
