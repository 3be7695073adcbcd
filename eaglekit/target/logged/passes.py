"""Whole sequences, gathered into passes of a bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from eaglekit.nn.device import ByDevice, Placement
from eaglekit.nn.prefixes import SharedRow, Span, whole_span
from eaglekit.target.model import TargetModel

_PASS_TOKENS = ByDevice(cpu=1024, accelerator=16384)
_MOST_PADDING = 1.1


@dataclass(frozen=True, slots=True)
class WholePass:
    members: Sequence[int]  # which of the sequences it holds
    inputs: dict[str, Any]  # for the language model
    spans: Sequence[Span]  # each member's places among the tokens of all the rows


def _shared_passes(sequences: Sequence[tuple[int, ...]], placement: Placement) -> Iterator[WholePass]:
    """A sequence that is mostly a repetition may overfill a pass, up to a few times."""
    most = _PASS_TOKENS.on(placement)
    rows: list[tuple[list[int], SharedRow]] = []
    for member, tokens in sorted(enumerate(sequences), key=lambda each: each[1]):
        shared = rows[-1][1].shared_length(tokens) if rows else 0
        if not rows or len(rows[-1][1].tokens) + len(tokens) - shared > max(most, min(4 * most, 8 * shared)):
            rows.append(([], SharedRow()))
        rows[-1][0].append(member)
        rows[-1][1].add(tokens)
    for members, row in rows:
        inputs = {"input_ids": placement.integers([row.tokens]), "position_ids": placement.integers([row.positions])}
        yield WholePass(members, inputs, row.spans)


def _padded_passes(sequences: Sequence[tuple[int, ...]], placement: Placement) -> Iterator[WholePass]:
    """Rows are padded at the end, which changes nothing before it in any causal model, hybrid or not."""
    batches: list[list[int]] = []
    for member, tokens in sorted(enumerate(sequences), key=lambda each: len(each[1])):
        is_full = batches and (len(batches[-1]) + 1) * len(tokens) > _PASS_TOKENS.on(placement)
        if not batches or is_full or len(tokens) > _MOST_PADDING * len(sequences[batches[-1][0]]):
            batches.append([])
        batches[-1].append(member)
    for members in batches:
        rows = [sequences[member] for member in members]
        width = len(rows[-1])
        padded = [tokens + tokens[-1:] * (width - len(tokens)) for tokens in rows]
        spans = [whole_span(len(tokens), start=row * width) for row, tokens in enumerate(rows)]
        yield WholePass(members, {"input_ids": placement.integers(padded)}, spans)


def _single_passes(sequences: Sequence[tuple[int, ...]], placement: Placement) -> Iterator[WholePass]:
    for member, tokens in enumerate(sequences):
        yield WholePass([member], {"input_ids": placement.integers([tokens])}, [whole_span(len(tokens))])


def text_passes(sequences: Sequence[Sequence[int]], model: TargetModel, *, shares: bool) -> Iterator[WholePass]:
    """With `shares`, which takes our attention, a beginning that several have is read once."""
    if model.is_plain:
        return _single_passes(list(map(tuple, sequences)), model.placement)
    return (_shared_passes if shares else _padded_passes)(list(map(tuple, sequences)), model.placement)
