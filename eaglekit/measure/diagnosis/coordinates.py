"""What the search varies, one thing at a time. A coordinate gives the rivals of a hypothesis."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, permutations
from typing import Any

from eaglekit.drafters.checks.tensors import TABLES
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
_NEAR = 2  # boundaries, or tokens
_MASKS_IN_A_RUN = 32
_MOST_RUNS = 6


def _choices(name: str, values: Sequence[Any]) -> Coordinate:
    """Each value, and the drafter's own."""

    def rivals(hypothesis: Hypothesis) -> list[Hypothesis]:
        own = without(hypothesis, name)
        every: list[Hypothesis] = [own, *(own | {name: value} for value in values)]
        return [other for other in every if other != hypothesis]

    return rivals


def _moved(taps: Sequence[int], index: int, boundary: int) -> list[int]:
    """If another of fc's inputs reads that boundary already, the two change places."""
    moved = [taps[index] if tap == boundary else tap for tap in taps]
    moved[index] = boundary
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
    boundaries: Sequence[int]  # those in the trace

    @property
    def _drafter(self) -> Drafter:
        return self.hypotheses.trained.drafter

    @property
    def _target_rope(self) -> Rope:
        target = self.hypotheses.target
        rope, _ = read_rope(target.text, target.context_length or self._drafter.context_length)
        return rope

    @property
    def _default_taps(self) -> tuple[int, ...]:
        return self._drafter.method.default_taps(self.hypotheses.target)

    def _with_taps(self, hypothesis: Hypothesis, candidates: Iterable[Sequence[int]]) -> list[Hypothesis]:
        current = self.hypotheses.taps(hypothesis)
        own = without(hypothesis, "taps")
        rivals: list[Hypothesis] = []
        for taps in dict.fromkeys(map(tuple, candidates)):
            can_run = len(set(taps) & set(self.boundaries)) == len(taps) == len(current)
            if can_run and taps != current:
                rivals.append(own if taps == self._drafter.method.taps else own | {"taps": taps})
        return rivals

    def _all_taps(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """The mistakes that move every tap: another convention, another order, or the default."""
        taps = self.hypotheses.taps(hypothesis)
        shifted = [[tap + shift for tap in taps] for shift in (-2, -1, 1, 2)]
        orders = islice(permutations(taps), _MOST_ORDERS)
        usual = [self._default_taps, self._drafter.method.taps]
        return self._with_taps(hypothesis, [*shifted, *orders, *usual])

    def _one_tap(self, hypothesis: Hypothesis, *, index: int, distance: float = math.inf) -> list[Hypothesis]:
        taps = self.hypotheses.taps(hypothesis)
        within = [boundary for boundary in self.boundaries if boundary >= 0 and abs(boundary - taps[index]) <= distance]
        return self._with_taps(hypothesis, [_moved(taps, index, boundary) for boundary in within])

    def near_taps(self, hypothesis: Hypothesis) -> list[Coordinate]:
        """None unless the hypothesis changes the taps."""
        return [partial(self._one_tap, index=index, distance=_NEAR) for index in range(len(hypothesis.get("taps", ())))]

    def usual_taps(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """In place of changed taps, the default and the stated ones, in the same order."""
        taps = hypothesis.get("taps", ())
        ranks = [sorted(taps).index(tap) for tap in taps]
        usual = (self._default_taps, sorted(self._drafter.method.taps))
        return self._with_taps(
            hypothesis, [[ids[rank] for rank in ranks] for ids in usual if len(ids) == len(taps) > 0]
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

    def _tables(self, *, keep_head: bool) -> Iterator[Coordinate]:
        if self._drafter.hidden_size != self.hypotheses.target.hidden_size:
            return
        for table, name in TABLES.items():
            if name in self._drafter.weights and not (keep_head and table == "head"):
                yield _choices(table, ["target"])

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
        yield from self._tables(keep_head=keep_head)
        if not method.tap_count and method.fc_inputs == 2:
            yield _choices("fc_order", [(1, 0)])
        for option, is_held in _switched_norms(self._drafter).items():
            if is_held:  # it needs its weight, so it can only be switched off
                yield _choices(option, [False])
        if isinstance(method, DFlash):
            yield flags.pop(0)  # the anchor's row
            yield self.mask_tokens()
            yield self._causalities()
        if method.tap_count:
            yield self._all_taps
        yield from flags[:1]
        for index in reversed(range(method.tap_count)):
            yield partial(self._one_tap, index=index)
        yield from flags[1:]
        yield self._rope_thetas()
        yield self._rope_scalings()
