"""How many tokens a target takes at once in the memory that is free, and what it needs for the longest request."""

from collections.abc import Sequence
from dataclasses import dataclass

from eaglekit.drafters.spec.cost import target_cost
from eaglekit.drafters.spec.footprint import LOGIT_BYTES, Footprint
from eaglekit.drafters.spec.target import Target
from eaglekit.nn.device import ByDevice, Placement
from eaglekit.nn.memory import Need

# Beyond these a batch gains no speed, and memory stays flat however many prompts there are.
MOST_KV_SLOTS = ByDevice(cpu=24_576, accelerator=524_288)
MOST_ROWS = ByDevice(cpu=128, accelerator=512)
MOST_QUEUED_BATCHES = 3  # batches' worth of requests that wait for the rows of a running one

# The most tokens in one pass, unless a request that is read whole has more.
_PROMPT_PASS = ByDevice(cpu=1024, accelerator=16_384)
_WHOLE_PASS = ByDevice(cpu=4096, accelerator=65_536)
_STATES_IN_FLIGHT = 4  # for each token of a paused pass: its embedding, the residual stream and what rotates it
_CHECKED_COPIES = 3  # of a request's hidden states, while the self-check compares them
_SCORED_ROWS = 256  # the most logits that are held for logged answers, or by the self-check
_SCORED_OF_A_LOGGED = 17

# A sweep of logged answers is stored at its end, so on a CPU it should take minutes at most.
_MOST_SWEEP_TOKENS = ByDevice(cpu=24_576, accelerator=262_144)
_LEAST_SWEEP_TOKENS = 2048
_SWEEP_PRODUCTS = 3e12  # of a weight and a token
_TOKENS_FOR_A_READING = 8192  # reading a weight takes as long as multiplying it with one to three hundred


@dataclass(frozen=True, slots=True)
class TokenBytes:
    """What each token of a batch takes."""

    kept: float  # for as long as the batch runs
    in_a_pass: float
    pass_tokens: int

    def of(self, tokens: int) -> float:
        return tokens * self.kept + min(tokens, self.pass_tokens) * self.in_a_pass

    def most_within(self, room: float) -> int:
        beside_a_full_pass = (room - self.pass_tokens * self.in_a_pass) / self.kept
        return int(max(1, room / (self.kept + self.in_a_pass), beside_a_full_pass))


@dataclass(frozen=True, slots=True)
class TargetMemory:
    target: Target
    footprint: Footprint
    placement: Placement
    layer_count: int  # of the hidden states that are kept

    @property
    def hidden_state_bytes(self) -> int:
        """Of one token."""
        return self.layer_count * self.target.hidden_size * self.placement.dtype.itemsize

    @property
    def row_bytes(self) -> float:
        """For a token's logits, and a request's recurrent state."""
        return self.footprint.vocabulary * 2 * LOGIT_BYTES + 2 * self.footprint.state_bytes

    def generating(self, cache_bytes: float) -> TokenBytes:
        """Hidden states are held twice until their answer ends. A hybrid reads its prompts whole."""
        pass_tokens = (_WHOLE_PASS if self.footprint.state_bytes else _PROMPT_PASS).on(self.placement)
        in_a_pass = self.footprint.per_token * self.placement.dtype.itemsize
        return TokenBytes(cache_bytes + 2 * self.hidden_state_bytes, in_a_pass, pass_tokens)

    @property
    def reading(self) -> TokenBytes:
        """For logged answers."""
        itemsize = self.placement.dtype.itemsize
        in_flight = _STATES_IN_FLIGHT * self.target.hidden_size * itemsize
        kept = in_flight + self.hidden_state_bytes * self.placement.on_cpu
        in_a_pass = self.footprint.per_token * itemsize + 2 * self.hidden_state_bytes
        return TokenBytes(kept, in_a_pass, _WHOLE_PASS.on(self.placement))

    def _sweep_limit(self, *, is_held: bool) -> float:
        """A target that is not held is read once for each sweep. On a GPU that is most of the time that it takes."""
        most = _MOST_SWEEP_TOKENS.on(self.placement)
        if not self.placement.on_cpu:
            return most if is_held else float("inf")
        cost = target_cost(self.target)
        used = cost.dense + cost.experts * cost.chosen_share
        least = _LEAST_SWEEP_TOKENS if is_held else _TOKENS_FOR_A_READING * (cost.dense + cost.experts) / used
        return max(least, min(most, _SWEEP_PRODUCTS / used))

    def sweep_tokens(self, on_device: int, on_host: int, *, is_held: bool) -> int:
        """With so many bytes to spare."""
        fitting = min(self.reading.most_within(on_device), on_host // max(1, self.hidden_state_bytes))
        return int(min(fitting, self._sweep_limit(is_held=is_held)))

    def _logit_bytes(self, rows: int) -> int:
        return min(rows, _SCORED_ROWS) * self.footprint.vocabulary * LOGIT_BYTES

    def _alone(self, length: int, *, is_logged: bool) -> float:
        """One request, and its self-check."""
        checked = length * _CHECKED_COPIES * self.hidden_state_bytes
        each = self.reading if is_logged else self.generating(self.footprint.cached * self.placement.dtype.itemsize)
        if is_logged or self.footprint.state_bytes:
            each = TokenBytes(each.kept, each.in_a_pass, length)
        return each.of(length) + checked + self.row_bytes + is_logged * self._logit_bytes(_SCORED_ROWS) / 2

    def least(self, longest: int, *, is_logged: bool) -> Need:
        """With one request at a time, and every weight that can be read as it runs."""
        working = self._alone(longest, is_logged=is_logged)
        on_host = self.footprint.loading_bytes + longest * (1 + _CHECKED_COPIES) * self.hidden_state_bytes
        return Need(self.footprint.least_bytes(self.placement.dtype.itemsize, working), on_host)

    def _full_batches(self, lengths: Sequence[int], most_rows: int | None, *, is_logged: bool) -> float:
        longest_first = sorted(lengths, reverse=True)
        if is_logged:
            tokens = min(sum(longest_first[:most_rows]), int(self._sweep_limit(is_held=True)))
            return self.reading.of(tokens) + self._logit_bytes(_SCORED_OF_A_LOGGED * len(lengths)) / 2
        rows = longest_first[: most_rows or MOST_ROWS.on(self.placement)]
        tokens = min(sum(rows), MOST_KV_SLOTS.on(self.placement))
        queued = min(sum(lengths) - tokens, MOST_QUEUED_BATCHES * tokens) * self.placement.on_cpu
        each = self.generating(self.footprint.cached * self.placement.dtype.itemsize)
        return each.of(tokens) + queued * self.hidden_state_bytes + len(rows) * self.row_bytes / 2

    def at_full_speed(self, lengths: Sequence[int], most_rows: int | None, *, is_logged: bool) -> Need:
        """With the whole target in memory, and full batches."""
        longest = max(lengths)
        checking = self._alone(longest, is_logged=is_logged) + (not is_logged) * self._logit_bytes(longest)
        working = max(checking, self._full_batches(lengths, most_rows, is_logged=is_logged))
        whole = Need(self.footprint.whole_bytes(self.placement.dtype.itemsize, working))
        return whole | self.least(longest, is_logged=is_logged)
