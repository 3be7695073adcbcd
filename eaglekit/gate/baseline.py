"""Compare with a stored report, prompt by prompt. Pairing cancels the differences between prompts, which are far
larger than the drop to be caught."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from eaglekit.decode.counters import Acceptance, by_conversation, influences, margin
from eaglekit.decode.settings import Identity
from eaglekit.findings import Code, EaglekitError, Finding

Pairs = Mapping[int, tuple[int, int]]  # drafts and accepted, by conversation
Outcome = Literal["passed", "failed", "undecided"]

REPORT_VERSION = 1
_FEWEST_PROMPTS = 4
# These change how the same quantity is computed, or draw another sample of it.
_FREE_SETTINGS = ("seed", "device", "mode", "prompts", "max_k", "overrides")


@dataclass(frozen=True, slots=True)
class Baseline:
    path: Path
    settings: Mapping[str, Any]
    fingerprints: Mapping[str, Any]
    pairs: Pairs
    position_rates: tuple[float, ...]
    by_context: dict[str, float | None]


@dataclass(frozen=True, slots=True)
class BaselineComparison:
    """`change` and its 95% `interval` are shares of the baseline's acceptance length."""

    outcome: Outcome
    prompts: int
    tolerance: float
    acceptance_length: float
    change: float
    interval: tuple[float, float] | None
    position_rates: tuple[float, ...] = ()
    by_context: dict[str, float | None] | None = None


def require_comparable(baseline: Baseline, settings: Mapping[str, Any], identity: Identity) -> None:
    differing = [
        f"{name} ({baseline.settings.get(name)} there, {value} here)"
        for name, value in settings.items()
        if name not in _FREE_SETTINGS and baseline.settings.get(name) != value
    ]
    for name, fingerprint in identity.fingerprints().items():
        stored = baseline.fingerprints.get(name)
        if name == "target_files" and stored is None:
            continue  # 0.1.0 stored none
        if stored not in (fingerprint, identity.aliases.get(name, fingerprint)):
            differing.append(f"the {name.replace('_files', ' (its other files)')}")
    if differing:
        message = f"The baseline {baseline.path} was measured with other settings: {', '.join(differing)}."
        raise EaglekitError(Code.UNDECIDED, message, "Use its settings, or store a new baseline.")


def _length(pairs: list[tuple[int, int]]) -> float:
    return 1 + sum(accepted for _, accepted in pairs) / sum(drafts for drafts, _ in pairs)


def compare_pairs(before: Pairs, after: Pairs, tolerance: float) -> BaselineComparison:
    """Fail on a drop beyond the tolerance whose interval excludes no change. Pass within the tolerance if the
    interval also rules out a drop of twice that, or of 2% if that is more. Anything else is undecided."""
    shared = [prompt for prompt in before if prompt in after and (before[prompt][0] or after[prompt][0])]
    old, new = [before[prompt] for prompt in shared], [after[prompt] for prompt in shared]
    if not (any(drafts for drafts, _ in old) and any(drafts for drafts, _ in new)):
        return BaselineComparison("undecided", 0, tolerance, _length(list(before.values())), 0.0, None)
    ratio = _length(new) / _length(old)
    change = ratio - 1
    if len(shared) < _FEWEST_PROMPTS:
        return BaselineComparison("undecided", len(shared), tolerance, _length(old), change, None)
    half = margin(
        [(now - ratio * then) / _length(old) for then, now in zip(influences(old), influences(new), strict=True)]
    )
    outcome: Outcome = "undecided"
    if change < -tolerance and change + half < 0:
        outcome = "failed"
    elif change >= -tolerance and change - half >= -max(2 * tolerance, 0.02):
        outcome = "passed"
    return BaselineComparison(outcome, len(shared), tolerance, _length(old), change, (change - half, change + half))


def pairs_of(acceptance: Acceptance) -> Pairs:
    return by_conversation((request.conversation, request.drafts, request.accepted) for request in acceptance.requests)


def baseline_finding(comparison: BaselineComparison) -> Finding | None:
    interval = comparison.interval
    span = f" (95% interval {interval[0]:+.1%} to {interval[1]:+.1%})" if interval else ""
    moved = f"{comparison.change:+.1%} from the baseline's {comparison.acceptance_length:.3f}{span}"
    allowed = f"{comparison.tolerance:.1%}"
    if comparison.outcome == "failed":
        found = f"{comparison.change:+.1%}"
        return Finding(
            Code.REGRESSION, f"Acceptance length moved {moved}.", expected=f"a drop within {allowed}", found=found
        )
    if comparison.outcome == "undecided":
        message = f"Too few prompts ({comparison.prompts}) to decide at a tolerance of {allowed}: it moved {moved}."
        return Finding(Code.UNDECIDED, message, fix="Use more prompts or longer answers, here and in the baseline.")
    return None
