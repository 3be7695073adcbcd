"""What the search varies in a drafter's files, one thing at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS
from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import MASK_EMBEDDING
from eaglekit.io.text import Json
from eaglekit.measure.diagnosis.hypotheses import Hypotheses, Hypothesis, without
from eaglekit.measure.diagnosis.search import Coordinate
from eaglekit.nn.patterns import with_causality
from eaglekit.nn.rope import DEFAULT_THETA, LLAMA3_SCALING, Rope, read_rope

_THETAS = (1e2, 1e3, 5e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6, 1e7, 1e8)
_ROPE = ("rope_theta", "rope_scaling")
_SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3")  # those that suit any size of head
_MOST_SWAPS = 15
_SPREAD = 8  # the far layers that are tried in place of one
_SHIFTS = (-2, -1, 1, 2)
_NEAR = 2  # tokens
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


def _in_order_of(aux_layers: Sequence[int], layer_ids: Sequence[int]) -> list[int]:
    """The ids, shuffled as those layers are."""
    return [layer_ids[sorted(aux_layers).index(aux_layer)] for aux_layer in aux_layers]


def switched_norms(drafter: Drafter) -> dict[str, bool]:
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
    keeps_head: bool  # the target's would hide a stale map without restoring the drafter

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
        shifted = [[aux_layer + shift for aux_layer in aux_layers] for shift in _SHIFTS]
        swaps = [_moved(aux_layers, one, aux_layers[other]) for one, other in combinations(range(len(aux_layers)), 2)]
        rolled = [aux_layers[by:] + aux_layers[:by] for by in (1, -1)]
        orders = [aux_layers[::-1], *rolled, *swaps[:_MOST_SWAPS]]
        usual = [self._default_aux_layers, self._drafter.method.aux_layers]
        return self._with_aux_layers(hypothesis, [*shifted, *orders, *usual])

    def _one_aux_layer(self, hypothesis: Hypothesis, *, index: int) -> list[Hypothesis]:
        """The near layers, and a few of the far ones: a layer is much like its neighbours, which a later race tries."""
        aux_layers = self.hypotheses.aux_layers(hypothesis)
        held = [layer_id for layer_id in self.layer_ids if layer_id >= 0]
        stride = math.ceil(len(held) / _SPREAD) if len(held) > 2 * _SPREAD else 1
        tried = [*(aux_layers[index] + shift for shift in _SHIFTS), *held[stride // 2 :: stride]]
        return self._with_aux_layers(hypothesis, [_moved(aux_layers, index, each) for each in tried if each in held])

    def _usual_sets(self) -> list[tuple[int, ...]]:
        """Of auxiliary layers: the default, and the stated ones by any convention."""
        stated = sorted(self._drafter.method.aux_layers)
        shifted = [tuple(aux_layer + shift for aux_layer in stated) for shift in (0, *_SHIFTS)]
        return [ids for ids in (self._default_aux_layers, *shifted) if len(ids) == self._drafter.method.num_aux_layers]

    def _usual_aux_layers(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        aux_layers = self.hypotheses.aux_layers(hypothesis)
        return self._with_aux_layers(hypothesis, [_in_order_of(aux_layers, ids) for ids in self._usual_sets()])

    def _with_rope(
        self, hypothesis: Hypothesis, *, theta: float, scaling: Mapping[str, Any] | None
    ) -> list[Hypothesis]:
        ours, other = self._drafter.attention.rope, without(hypothesis, *_ROPE)
        if theta != ours.theta:
            other["rope_theta"] = theta
        if scaling != ours.scaling:
            other["rope_scaling"] = dict(scaling or {"rope_type": "default"})
        return [other]

    def usual(self, hypothesis: Hypothesis) -> Iterator[Coordinate]:
        if "taps" in hypothesis and tuple(sorted(hypothesis["taps"])) not in self._usual_sets():
            yield self._usual_aux_layers
        if hypothesis.keys() & _ROPE:
            theirs, scaling = self._target_rope, self._drafter.attention.rope.scaling
            yield partial(self._with_rope, theta=DEFAULT_THETA, scaling=scaling)
            scaling = theirs.scaling if theirs.kind in _SCALINGS else scaling
            yield partial(self._with_rope, theta=max(theirs.theta, 1), scaling=scaling)

    def simpler(self, hypothesis: Hypothesis) -> Iterator[Hypothesis]:
        """Of auxiliary layers, their order is one change. So is a usual set, and in any other each moved layer."""
        yield from (without(hypothesis, name) for name in hypothesis)
        aux_layers, stated = hypothesis.get("taps", ()), self._drafter.method.aux_layers
        if not aux_layers:
            return
        in_order = tuple(sorted(aux_layers))
        nearer = [_in_order_of(aux_layers, sorted(stated))] if len(stated) == len(aux_layers) else []
        if in_order not in self._usual_sets():
            put_back = (_moved(in_order, index, layer) for index, layer in enumerate(stated[: len(aux_layers)]))
            nearer += [
                _in_order_of(aux_layers, sorted(ids))
                for ids in put_back
                if set(ids) - {*stated} < {*in_order} - {*stated}
            ]
        yield from self._with_aux_layers(hypothesis, [in_order, *nearer])

    @staticmethod
    def subjects(hypothesis: Hypothesis) -> set[str]:
        return {"rope" if name in _ROPE else name for name in hypothesis}

    def _rope_thetas(self) -> Coordinate:
        thetas = {*_THETAS, max(self._target_rope.theta, 1)} - {self._drafter.attention.rope.theta}
        return _choices("rope_theta", sorted(thetas))

    def _rope_scalings(self) -> Coordinate:
        ours, theirs = self._drafter.attention.rope, self._target_rope
        scalings: list[Json] = []
        if theirs.scaling and theirs.kind in _SCALINGS:
            scalings.append(dict(theirs.scaling))
        if ours.scaling:
            scalings.append({"rope_type": "default"})
        scalings += [{"rope_type": "linear", "factor": factor} for factor in (2.0, 4.0, 8.0)]
        context_length = self._drafter.context_length
        scalings.append({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": context_length})
        scalings.append({"rope_type": "llama3", "factor": 8.0, **LLAMA3_SCALING})
        return _choices("rope_scaling", [scaling for scaling in scalings if scaling != ours.scaling])

    def _vocab_weights(self) -> Iterator[Coordinate]:
        if self._drafter.hidden_size != self.hypotheses.target.hidden_size:
            return
        for which, name in VOCAB_WEIGHTS.items():
            if name in self._drafter.weights and not (self.keeps_head and which == "head"):
                yield _choices(which, ["target"])

    def _causalities(self) -> Coordinate:
        patterns = self._drafter.attention.patterns
        distinct = {with_causality(patterns, causal): causal for causal in ("sliding", True, False)}
        return _choices("causal", [causal for each, causal in distinct.items() if each != patterns])

    def _mask_tokens(self) -> Coordinate:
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

    def _each(self) -> Iterator[Coordinate]:
        drafter, method = self._drafter, self._drafter.method
        yield from self._vocab_weights()
        yield _choices("token_map", list(self.hypotheses.token_maps))
        if not method.num_aux_layers and method.fc_inputs == 2:
            yield _choices("fc_order", [(1, 0)])
        for option, is_held in switched_norms(drafter).items():
            if is_held:  # it needs its weight, so it can only be switched off
                yield _choices(option, [False])
        for flag in method.searched_flags():
            yield _choices(flag, [not method.flags[flag]])
        if isinstance(method, DFlash):
            yield self._causalities()
            if MASK_EMBEDDING not in drafter.weights:  # which takes the place of any token's
                yield self._mask_tokens()
        if method.num_aux_layers:
            yield self._all_aux_layers
        for index in range(method.num_aux_layers):
            yield partial(self._one_aux_layer, index=index)
        yield _choices("adjacent_pairs", [not self.hypotheses.has_adjacent_pairs])
        yield self._rope_thetas()
        yield self._rope_scalings()

    def coordinates(self) -> list[Coordinate]:
        return list(self._each())
