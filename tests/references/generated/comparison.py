"""What eaglekit says of a case, as it is and once converted, and whether an engine's outcome bears that out."""

import hashlib
import json
import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import eaglekit
from eaglekit import Code, EaglekitError
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.spec.target import open_target
from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.engines.model_refs import launch_as_given
from eaglekit.engines.readers import launch_command
from eaglekit.io.formats.checkpoint import open_checkpoint
from eaglekit.options import Options
from tests.references.generated.cases import NEW_TOKENS, Case

OUTCOMES = {
    "fine": "ran",
    "will run with silent loss": "ran",
    "will crash on a request": "crashed",
    "will not start": "refused",
}
_UNLOADED = {Code.UNINITIALISED, Code.ARCHITECTURE}  # if it runs in spite of these, some weight is not loaded
_ROUNDING = 0.2  # in half precision the answers part ways, and only the acceptance length stays this near


@dataclass(frozen=True)
class Claim:
    """Counters are the rounds, and then the drafts accepted at each position."""

    case: Case
    form: str  # `as-is` or `converted`
    command: str
    fingerprint: str  # of what the engine was given
    verdict: str
    messages: tuple[str, ...]
    as_trained: list[int] | None
    as_read: list[int] | None  # None if the engine would leave some weight unloaded
    in_float32: bool = False  # though its counters are not exact

    @property
    def key(self):
        return f"{self.case} {self.form}"


def _counters(case, target, draft, **options):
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


def _fingerprint(command, target, draft):
    checkpoint = open_checkpoint(draft)
    config = {key: value for key, value in checkpoint.config.values.items() if key != "eaglekit"}
    tensors = {name: [tensor.dtype, tensor.shape] for name, tensor in checkpoint.tensors.items()}
    text = json.dumps([command, config, tensors, target.name], sort_keys=True)
    return hashlib.sha256(text.replace(str(draft), "DRAFT").replace(str(target), "TARGET").encode()).hexdigest()[:12]


def _claim(case, form, engine, *, target, draft, overrides, as_trained):
    report = eaglekit.check(draft, target, engines=[engine], serving=case.serving, overrides=overrides)
    verdict = report.engines[0].verdict
    is_loaded = OUTCOMES[verdict] == "ran" and _UNLOADED.isdisjoint(report.engines[0].codes)
    if Code.CONTEXT in report.engines[0].codes and verdict == "fine":  # it warns that drafting stops, for whole batches
        is_loaded, as_trained = False, None
    command = _command(case, engine, target, draft, overrides)
    return Claim(
        case=case,
        form=form,
        command=command,
        fingerprint=_fingerprint(command, target, draft),
        verdict=verdict,
        messages=tuple(finding.message for finding in report.findings if finding.severity == "error"),
        as_trained=as_trained,
        as_read=_counters(case, target, draft, engine=engine, overrides=overrides) if is_loaded else None,
    )


def claims(case, engine, root):
    """The second is left out where `convert` refuses. There is none for files that eaglekit cannot read."""
    target = case.save_target(root)
    folder = Path(tempfile.mkdtemp(prefix=f"{case.seed}-", dir=root))  # engines guess from the words in a path
    source, converted = case.save_drafter(folder / case.folder), folder / "converted"
    overrides = case.overrides(source)
    try:
        as_trained = _counters(case, target, source, overrides=overrides)
    except EaglekitError:
        return []
    claim = partial(_claim, case, engine=engine, target=target, as_trained=as_trained)
    found = [claim("as-is", draft=source, overrides=overrides)]
    options = eaglekit.Conversion(engines=(engine,))
    if eaglekit.convert(source, converted, target, options=options, serving=case.serving, overrides=overrides).passed:
        found.append(claim("converted", draft=converted, overrides=eaglekit.Overrides()))
    return found


def run_claim(run_command, claim):
    case = claim.case
    dtype = "float32" if case.is_exact or claim.in_float32 else None
    answer = run_command(claim.command, case.prompts, NEW_TOKENS, dtype=dtype, label=claim.key.replace("/", "_"))
    run = {"case": str(case), "form": claim.form, "given": claim.fingerprint, "outcome": answer["outcome"]}
    if answer["outcome"] == "ran":
        run["counters"] = [answer["drafts"], *answer["accepted"], *[0] * case.k][: case.k + 1]
    elif "error" in answer:
        run["error"] = re.sub(r"/[\w./@+-]+", "PATH", answer["error"])[:160]
    return run


def _length(counters):
    return 1 + sum(counters[1:]) / max(1, counters[0])


def _are_alike(case, ours, theirs):
    if case.is_exact:
        return ours == theirs
    return ours is not None and abs(_length(ours) / _length(theirs) - 1) < _ROUNDING


def disagreement(claim, run):
    """None if the engine's run bears the claim out."""
    if OUTCOMES[claim.verdict] != run["outcome"]:
        return f"{claim.verdict}, but the engine {run['outcome']}: {run.get('error', '')}"
    if claim.form == "converted" and claim.verdict != "fine":
        return f"{claim.verdict} once converted"
    if run["outcome"] != "ran":
        return None
    theirs = run["counters"]
    if claim.verdict == "fine" and claim.as_trained and not _are_alike(claim.case, claim.as_trained, theirs):
        return f"fine at {claim.as_trained}, but the engine counts {theirs}"
    if claim.as_read and not _are_alike(claim.case, claim.as_read, theirs):
        return f"read as {claim.as_read}, but the engine counts {theirs}"
    return None
