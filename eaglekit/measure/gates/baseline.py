"""Compare with a stored report, prompt by prompt. Pairing cancels the differences between prompts, which are far
larger than the drop to be caught."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from eaglekit.drafters.mtp.signature import HEAD_SIGNATURE
from eaglekit.engines.deployment import Deployment, Inherited
from eaglekit.findings import Code, EaglekitError, Finding
from eaglekit.io.privacy import public_settings
from eaglekit.measure.metrics import Acceptance, by_conversation, influences, margin, merged, repeats_among
from eaglekit.options import changed_values

if TYPE_CHECKING:
    from eaglekit.recording.source import TraceSource

Pairs = Mapping[int, tuple[int, int]]  # drafts and accepted, by conversation
Outcome = Literal["passed", "failed", "undecided"]

REPORT_VERSION = 1
_FEWEST_PROMPTS = 4
# These change how the same quantity is computed, or draw another sample of it. An engine
# is part of what is gated, as the drafter is.
_FREE_SETTINGS = (
    "seed",
    "device",
    "features",
    "mode",
    "engine",
    "prompts",
    "max_k",
    "overrides",
    "skip_long_prompts",
    "request_settings",
)


@dataclass(frozen=True, slots=True)
class Baseline:
    path: Path
    settings: Mapping[str, Any]
    fingerprints: Mapping[str, Any]
    pairs: Pairs
    position_rates: tuple[float, ...]
    by_context: dict[str, float | None]
    inherited: Inherited
    draw_seed: int | None = None  # if its run stopped before the last prompt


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


def require_comparable(
    baseline: Baseline, settings: Mapping[str, Any], source: "TraceSource", *, is_head: bool
) -> None:
    """An MTP head lies in its target's files, so a new one comes with a new target. That is then what is gated."""
    free = {
        "request_settings",
        *(("target", "target_files") if is_head and HEAD_SIGNATURE in baseline.fingerprints else ()),
    }
    identity, ours = source.identity, source.input_fingerprints()
    theirs = public_settings(baseline.settings)
    differing = [
        f"{name} ({theirs.get(name)} there, {value} here)"
        for name, value in (public_settings(settings) | {"prompt_count": source.prompt_count}).items()
        if name not in _FREE_SETTINGS and theirs.get(name) != value
    ]
    if source.options.gates.may_stop and baseline.draw_seed not in (None, source.draw_seed):
        differing.append(f"the seed that draws the prompts ({baseline.draw_seed} there, {source.draw_seed} here)")
    if baseline.fingerprints.get("request_settings") != ours.get("request_settings"):
        differing.append("the records' own sampling")
    for name in [name for name in ours if name not in free]:
        stored = baseline.fingerprints.get(name)
        if name == "target_files" and stored is None:
            continue  # 0.1.0 stored none
        is_same = stored in (ours[name], identity.aliases.get(name, ours[name]))
        is_same = is_same or (name == "tokenizer" and source.has_tokenizer(baseline.fingerprints))
        if not is_same:
            differing.append(f"the {name.replace('_files', ' (its other files)')}")
    if differing:
        message = f"The baseline {baseline.path} was measured with other settings: {', '.join(differing)}."
        fix = "Use its settings, or store a new baseline."
        if "the target" in differing:
            fix += " To compare two targets, give --target or --trace twice."
        raise EaglekitError(Code.UNDECIDED, message, fix)


def _length(pairs: Sequence[tuple[int, int]]) -> float:
    return 1 + sum(accepted for _, accepted in pairs) / sum(drafts for drafts, _ in pairs)


def paired_moves(old: Sequence[tuple[int, int]], new: Sequence[tuple[int, int]]) -> tuple[float, float, list[float]]:
    """The old acceptance length, its change as a share of it, and how far each prompt moves that change."""
    old_length = _length(old)
    ratio = _length(new) / old_length
    paired = zip(influences(old), influences(new), strict=True)
    return old_length, ratio - 1, [(now - ratio * then) / old_length for then, now in paired]


def _outcome(change: float, half_width: float, tolerance: float) -> Outcome:
    """Fail on a drop beyond the tolerance whose interval excludes no change. Pass within the tolerance if the
    interval also rules out a drop of twice that, or of 2% if that is more. Anything else is undecided."""
    if change < -tolerance and change + half_width < 0:
        return "failed"
    if change >= -tolerance and change - half_width >= -max(2 * tolerance, 0.02):
        return "passed"
    return "undecided"


def compare_pairs(before: Pairs, after: Pairs, tolerance: float) -> BaselineComparison:
    undecided = BaselineComparison(
        outcome="undecided",
        prompts=0,
        tolerance=tolerance,
        acceptance_length=_length(list(before.values())),
        change=0.0,
        interval=None,
    )
    shared = [prompt for prompt in before if prompt in after and (before[prompt][0] or after[prompt][0])]
    old = [before[prompt] for prompt in shared]
    new = [after[prompt] for prompt in shared]
    if not (any(drafts for drafts, _ in old) and any(drafts for drafts, _ in new)):
        return undecided

    old_length, change, moves = paired_moves(old, new)
    measured = replace(undecided, prompts=len(shared), acceptance_length=old_length, change=change)
    if len(shared) < _FEWEST_PROMPTS:
        return measured

    half_width = margin(moves)
    interval = (change - half_width, change + half_width)
    return replace(measured, outcome=_outcome(change, half_width, tolerance), interval=interval)


def _compare_samples(before: Pairs, after: Acceptance, tolerance: float) -> BaselineComparison:
    """Both sides had the same prompts, and so the same repeats."""
    repeats = repeats_among(after.requests)
    return compare_pairs(merged(before, repeats), merged(by_conversation(after.requests), repeats), tolerance)


def compare_paired(before: Acceptance, after: Acceptance) -> BaselineComparison:
    """Two measurements on the same prompts."""
    return _compare_samples(by_conversation(before.requests), after, tolerance=0)


def compare_with_baseline(baseline: Baseline, acceptance: Acceptance, tolerance: float) -> BaselineComparison:
    comparison = _compare_samples(baseline.pairs, acceptance, tolerance)
    return replace(comparison, position_rates=baseline.position_rates, by_context=baseline.by_context)


def baseline_findings(comparison: BaselineComparison) -> Iterator[Finding]:
    interval = comparison.interval
    span = f" (95% interval {interval[0]:+.1%} to {interval[1]:+.1%})" if interval else ""
    change = f"{comparison.change:+.1%}"
    moved = f"{change} from the baseline's {comparison.acceptance_length:.3f}{span}"
    allowed = f"{comparison.tolerance:.1%}"
    if comparison.outcome == "failed":
        yield Finding(
            Code.REGRESSION, f"Acceptance length moved {moved}.", expected=f"a drop within {allowed}", found=change
        )
    if comparison.outcome == "undecided":
        message = f"Too few prompts ({comparison.prompts}) to decide at a tolerance of {allowed}: it moved {moved}."
        yield Finding(Code.UNDECIDED, message, fix="Use more prompts or longer answers, here and in the baseline.")


def measured_settings(source: "TraceSource", deployment: Deployment, **others: object) -> dict[str, Any]:
    """As a report stores them, and so as a baseline is compared."""
    identity = source.identity
    settings = {
        "k": deployment.k,
        "tree": deployment.tree and asdict(deployment.tree),
        "sample_drafts": bool(deployment.sample_drafts),
        **asdict(identity.settings),
        "prompt_count": len(identity.prompts),
        "device": source.replay_placement.device.type,
        "features": source.features,
        **others,
        "overrides": changed_values(source.options.overrides),
    }
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return plain
