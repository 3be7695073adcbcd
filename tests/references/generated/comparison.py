"""What eaglekit says of a case, as it is and once converted, and whether an engine's outcome bears that out."""

import hashlib
import json
import re
import tempfile
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import eaglekit
from eaglekit import Code, EaglekitError
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.engines.model_refs import launch_as_given
from eaglekit.engines.readers import launch_command
from eaglekit.findings import errors
from eaglekit.io.formats.checkpoint import open_checkpoint
from eaglekit.options import Options
from tests.references.generated.cases import LAYOUTS, NEW_TOKENS, Case
from tests.references.generated.causes import explains

FINE, LOSS = "fine", "will run with silent loss"
OUTCOMES = {FINE: "ran", LOSS: "ran", "will crash on a request": "crashed", "will not start": "refused"}
_DRAWS = 16
_WORDY = re.compile(r"^pydantic_core\S+ | (The available parameters|Supported architectures|\[type=).*")
_SMALL_CACHE = ("--kv-cache-memory-bytes", "40000000")  # clearing the usual one is a third of a run
_ONLY_NORMS = re.compile(r"builds (\S*norm\S*, )+finds no such tensor")  # they start as ones
_ROUNDING = 0.2  # in half precision the answers part ways, and only the acceptance length stays this near


@dataclass(frozen=True)
class Claim:
    """Counters are the rounds, and then the drafts accepted at each position."""

    case: Case
    form: str  # `as-is` or `converted`
    command: str
    fingerprint: str  # of what the engine was given
    verdict: str
    findings: tuple[eaglekit.Finding, ...]  # the errors
    as_trained: list[int] | None  # None where the engine would not run
    as_read: list[int] | None  # None if the engine would leave some weight unloaded
    in_float32: bool = False  # though its counters are not exact
    stops_drafting: bool = False  # it warns of a context that a request passes

    @property
    def key(self):
        return f"{self.case} {self.form}"

    @property
    def is_unfelt(self):
        return self.verdict == LOSS and self.as_read == self.as_trained


def counters(case, target, draft, **options):
    acceptance = eaglekit.validate(
        target,
        draft,
        serving=case.serving,
        prompts=eaglekit.Prompts(file=target / "prompts.txt"),
        decoding=eaglekit.Decoding(k=case.k, max_k=case.k, max_new_tokens=NEW_TOKENS),
        runtime=eaglekit.Runtime(device="cpu", dtype="float32"),
        **options,
    ).acceptance
    return acceptance and [acceptance.drafts, *acceptance.accepted_per_position]


def _command(case, engine, target, draft, overrides):
    """As a report prints it, though also where the verdict is not fine."""
    opened = open_target(target, case.serving.hf_overrides)
    trained, _ = open_drafter(draft, overrides, opened)
    deployment = resolve_deployment(
        Options(serving=case.serving, decoding=eaglekit.Decoding(k=case.k)), opened, is_measured=False
    )
    launch = launch_as_given(opened, trained, draft)
    return launch_command(select_releases([engine]).releases[0], trained.drafter, deployment, launch)


def _fingerprint(case, command, target, draft):
    checkpoint = open_checkpoint(draft)
    config = {key: value for key, value in checkpoint.config.values.items() if key != "eaglekit"}
    rope_order = [key for key in config.get("transformer_layer_config", config) if key.startswith("rope_")]
    tensors = {name: [tensor.dtype, tensor.shape] for name, tensor in checkpoint.tensors.items()}
    text = json.dumps([command, config, rope_order, tensors, target.name, case.draw], sort_keys=True)
    return hashlib.sha256(text.replace(str(draft), "DRAFT").replace(str(target), "TARGET").encode()).hexdigest()[:12]


def _leaves_unloaded(finding):
    """If the engine runs in spite of this, some weight holds whatever was in memory."""
    is_uninitialised = finding.code is Code.UNINITIALISED and not _ONLY_NORMS.search(finding.message)
    return is_uninitialised or (finding.code is Code.ARCHITECTURE and finding.severity == "error")


def _passes_context(case, finding):
    return finding.code is Code.CONTEXT and finding.severity == "warning" and case.longest_sequence > int(finding.found)


def _claim(case, form, engine, *, target, draft, overrides, as_trained, replays_fine):
    report = eaglekit.check(draft, target, engines=[engine], serving=case.serving, overrides=overrides)
    verdict = report.engines[0].verdict
    runs = OUTCOMES.get(verdict) == "ran"
    stops_drafting = runs and any(_passes_context(case, finding) for finding in report.findings)
    is_predicted = runs and not stops_drafting and not any(map(_leaves_unloaded, report.findings))
    is_replayed = is_predicted and (replays_fine or verdict != FINE)
    command = _command(case, engine, target, draft, overrides)
    return Claim(
        case=case,
        form=form,
        command=command,
        fingerprint=_fingerprint(case, command, target, draft),
        verdict=verdict,
        findings=tuple(errors(report.findings)),
        as_trained=as_trained() if runs else None,
        as_read=counters(case, target, draft, engine=engine, overrides=overrides) if is_replayed else None,
        stops_drafting=stops_drafting,
    )


def _scratch(case, root):
    return Path(tempfile.mkdtemp(prefix=f"{case.seed}-", dir=root))  # engines guess from the words in a path


def _as_trained(case, target, source, root):
    """Where a trait or the layout has damaged the files, these are the counters of the drafter that they came from."""
    is_whole = not any(trait.is_damage for trait in case.traits)
    if is_whole and (counted := counters(case, target, source, overrides=case.overrides(source), as_trained=True)):
        return counted
    plain = replace(case, layout=next(iter(LAYOUTS[case.kind])))
    whole = plain.save_drafter(_scratch(case, root) / case.folder, whole=True)
    return counters(case, target, whole, overrides=plain.overrides(whole), as_trained=True)


def predicted(case, engine, root):
    """The verdict and its errors, without measuring. None for files that eaglekit cannot read."""
    source = case.save_drafter(_scratch(case, root) / case.folder)
    try:
        report = eaglekit.check(
            source, case.save_target(root), engines=[engine], serving=case.serving, overrides=case.overrides(source)
        )
    except EaglekitError:
        return None
    return report.engines[0].verdict, [(finding.code, finding.predicate) for finding in errors(report.findings)]


def claims(case, engine, root, *, replays_fine=True):
    """The second is left out where `convert` refuses. There is none for files that eaglekit cannot read.

    Files that are fine must count as trained. With `replays_fine` they are also replayed as the engine reads them.
    """
    target, folder = case.save_target(root), _scratch(case, root)
    source, converted = case.save_drafter(folder / case.folder), folder / "converted"
    overrides = case.overrides(source)
    as_trained = cache(partial(_as_trained, case, target, source, root))
    claim = partial(_claim, case, engine=engine, target=target, as_trained=as_trained, replays_fine=replays_fine)
    try:
        found = [claim("as-is", draft=source, overrides=overrides)]
    except EaglekitError:
        return []
    if found[0].is_unfelt and case.draw + 1 < _DRAWS:
        return claims(replace(case, draw=case.draw + 1), engine, root, replays_fine=replays_fine)
    options = case.conversion(engine)
    if eaglekit.convert(source, converted, target, options=options, serving=case.serving, overrides=overrides).passed:
        found.append(claim("converted", draft=converted, overrides=eaglekit.Overrides()))
    return found


def run_claim(run_command, claim):
    case = claim.case
    dtype = "float32" if case.is_exact or claim.in_float32 else None
    flags = _SMALL_CACHE if isinstance(case, Case) and claim.command.startswith("vllm") else ()
    label = claim.key.replace("/", "_")
    answer = run_command(claim.command, case.prompts, NEW_TOKENS, dtype=dtype, label=label, flags=flags)
    run = {"case": str(case), "form": claim.form, "given": claim.fingerprint, "outcome": answer["outcome"]}
    if answer["outcome"] == "ran":
        run["counters"] = [answer["drafts"], *answer["accepted"], *[0] * case.k][: case.k + 1]
    elif "error" in answer:
        error = re.sub(r"(?<!\w)/[\w./@+-]+", "PATH", _WORDY.sub("", answer["error"]))
        run |= {"error": error[:200], "at": answer["at"]}
    return run


def _length(counted):
    return 1 + sum(counted[1:]) / max(1, counted[0])


def _are_alike(case, ours, theirs):
    if case.is_exact:
        return ours == theirs
    return ours is not None and abs(_length(ours) / _length(theirs) - 1) < _ROUNDING


def _miscount(claim, theirs):
    case = claim.case
    if claim.verdict == LOSS and claim.as_trained in (theirs, None):
        return f"{LOSS}, but the engine counts {theirs}, and as trained it is {claim.as_trained}"
    if claim.stops_drafting:
        return f"it would stop drafting, but the engine counts {theirs}" if theirs == claim.as_trained else None
    if claim.verdict == FINE and not _are_alike(case, claim.as_trained, theirs):
        return f"fine at {claim.as_trained}, but the engine counts {theirs}"
    if claim.as_read and not _are_alike(case, claim.as_read, theirs):
        return f"read as {claim.as_read}, but the engine counts {theirs}"
    return None


def disagreement(claim, run):
    """None if the engine's run bears the claim out."""
    failure = f"{run.get('error', '')} [{run.get('at', '')}]"
    if OUTCOMES.get(claim.verdict) != run["outcome"]:
        return f"{claim.verdict}, but the engine {run['outcome']}: {run.get('counters', failure)}"
    if claim.form == "converted" and claim.verdict != FINE:
        return f"{claim.verdict} once converted"
    if run["outcome"] == "ran":
        return _miscount(claim, run["counters"])
    if not any(explains(finding, failure) for finding in claim.findings if finding.verdict == claim.verdict):
        return f"{claim.verdict}, but for another cause: {failure}"
    return None
