"""Compare the drafter as trained with the drafter as an engine reads it. Each difference is a finding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from eaglekit.drafter import EMBEDDING, HEAD, MAP, Drafter
from eaglekit.engines.profiles import PROFILES, is_newest
from eaglekit.engines.reading import Deployment, Log, Profile, Reading, Stop, Verdict
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.patterns import SlowPattern
from eaglekit.files.tensors import Equality, Tensor, compare, is_zero, with_rows
from eaglekit.findings import Code, EaglekitError, Finding, Severity, errors, listing, naming
from eaglekit.rope import same_rotation
from eaglekit.target import Table, Target

_OPTIONS = (
    *("layers", "heads", "kv_heads", "head_dim", "qk_norm", "attention", "logit_scale", "llama4"),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
    *("embedding_norm", "first_input_norm", "final_norm"),
)
# Faults of the drafter itself: an engine can read it exactly and still serve it badly.
_FAITHFULLY_BROKEN = {Code.NOT_FINITE, Code.WRONG_TARGET, Code.MAP_INVALID, Code.TENSOR_MISSING, Code.HEAD_MISSING}
TABLES: dict[Table, str] = {"embedding": EMBEDDING, "head": HEAD}


def against_target(own: Tensor, table: Table, target: Target, *, sample: bool) -> Equality | None:
    """Compare a drafter's table with the target's, padding aside. None when the target's is not at hand."""
    if own.shape[1:] != (target.width,):
        return "different"
    theirs = target.table(table)
    if theirs is None:
        return None
    rows = min(own.rows, theirs.rows)
    return compare(with_rows(own, rows), with_rows(theirs, rows), sample=sample)


def _shown(name: str, drafter: Drafter) -> str:
    if name == "attention" and not drafter.llama4:
        return f"sliding_window {[layer.window for layer in drafter.attention]}"
    return str(getattr(drafter, name)).lower()


def _compare_options(log: Log, trained: Drafter, read: Drafter) -> None:
    for name in _OPTIONS:
        implied = name == "attention" and read.layers != trained.layers
        if getattr(read, name) != getattr(trained, name) and not implied:
            expected, found = _shown(name, trained), _shown(name, read)
            code = Code.LAYER_COUNT if name == "layers" else Code.ENGINE_OPTION
            log.lose(code, f"reads {name} as {found}, not {expected}.", expected=expected, found=found)
    if abs(read.eps / trained.eps - 1) > 1e-6:
        expected, found = f"{trained.eps:g}", f"{read.eps:g}"
        log.lose(Code.ENGINE_OPTION, f"reads rms_norm_eps as {found}, not {expected}.", expected=expected, found=found)
    if read.boundaries != trained.boundaries:
        expected, found = (str(list(drafter.taps) or "the final state") for drafter in (trained, read))
        log.lose(Code.ENGINE_TAPS, f"taps boundaries {found}, not {expected}.", expected=expected, found=found)
    if not same_rotation(read.rope, trained.rope, trained.head_dim):
        expected, found = str(trained.rope), str(read.rope)
        log.lose(Code.ENGINE_ROPE, f"rotates with {found}, not with {expected}.", expected=expected, found=found)


def _compare_weights(log: Log, trained: Drafter, read: Drafter) -> None:
    dropped = [
        name
        for name, tensor in trained.weights.items()
        if name.endswith(".bias") and name not in read.weights and not is_zero(tensor)
    ]
    if dropped:
        log.lose(
            Code.ENGINE_BIAS, f"builds no {listing(dropped)}, and drops it.", expected=listing(dropped), found="none"
        )
    if read.draft_vocabulary == trained.draft_vocabulary and (MAP in trained.weights or MAP in read.weights):
        wrong = int(np.count_nonzero(read.token_ids() != trained.token_ids()))
        if wrong:
            log.lose(Code.ENGINE_MAP, f"maps {wrong} of {read.draft_vocabulary} draft tokens to other target ids.")


def _compare_tables(log: Log, trained: Drafter, read: Drafter, target: Target, *, sample: bool) -> None:
    for table, name in TABLES.items():
        own = trained.weights.get(name)
        if (own is None) == (name not in read.weights) or any(f.code is Code.TIED_HEAD for f in log.findings):
            continue
        if own is None:  # the user set the file's table aside, but the engine still finds it
            if (
                log.verdict is Verdict.FINE
                and against_target(read.weights[name], table, target, sample=sample) == "different"
            ):
                log.lose(Code.TABLE_REPLACED, f"uses the file's {table}, not the target's.")
            continue
        reduced = table == "head" and MAP in trained.weights
        equality = "different" if reduced else against_target(own, table, target, sample=sample)
        if equality == "different":
            log.lose(Code.TABLE_REPLACED, f"replaces the drafter's own {table} with the target's, which differs.")
        elif equality is None:
            message = f"replaces the drafter's {table} with the target's, whose weights are not at hand to compare."
            log.warn(Code.TABLE_REPLACED, message)


def read_as(
    profile: Profile,
    checkpoint: Checkpoint,
    deployment: Deployment,
    *,
    general: Sequence[Finding] = (),
    sample: bool = True,
) -> Reading:
    """What the engine would make of these files. `general` holds the findings that concern no one engine. With
    `sample`, large tables are compared by a few rows."""
    log = Log(profile)
    try:
        with naming(checkpoint.name, deployment.target.name):
            read = profile.build(log, checkpoint, deployment)
    except Stop:
        return log.reading(None)
    _compare_options(log, deployment.trained, read)
    codes = {finding.code for finding in errors(general)}
    if log.verdict in (Verdict.FINE, Verdict.SILENT_LOSS) and Code.TENSOR_SHAPE not in codes:
        _compare_weights(log, deployment.trained, read)
        _compare_tables(log, deployment.trained, read, deployment.target, sample=sample)
    if log.verdict is Verdict.FINE and (fatal := sorted(codes & _FAITHFULLY_BROKEN)):
        log.lose(fatal[0], "loads the drafter as it is, fault and all.")
    return log.reading(read)


def engine_findings(readings: Sequence[Reading], *, chosen: bool) -> list[Finding]:
    """Where the user chose no engine, only an error that none escapes remains an error."""
    findings = [finding for reading in readings for finding in reading.findings]
    if chosen:
        return findings
    codes = [{finding.code for finding in errors(reading.findings)} for reading in readings if reading.applicable]
    inescapable = set.intersection(*codes) if codes else set()
    return [finding if finding.code in inescapable else replace(finding, severity="warning") for finding in findings]


def survey(checkpoint: Checkpoint, deployment: Deployment, general: Sequence[Finding]) -> list[Reading]:
    """Every engine's reading. A field that only one of them needs, and cannot read, stops only that one."""
    readings = []
    for profile in PROFILES:
        try:
            readings.append(read_as(profile, checkpoint, deployment, general=general))
        except EaglekitError as error:
            if isinstance(error, SlowPattern) or error.finding.code is Code.HUB:
                raise
            log = Log(profile)
            log.refuse(Code.ENGINE_CONFIG, f"cannot read these files: {error.finding.message}", fix=error.finding.fix)
            readings.append(log.reading(None))
    return readings


def no_engine(readings: Sequence[Reading], severity: Severity) -> list[Finding]:
    """A finding unless the newest release of some engine is fine. An old one serves only those who name it."""
    fine = [reading.profile for reading in readings if reading.verdict is Verdict.FINE]
    if any(map(is_newest, fine)):
        return []
    failing = "; ".join(f"{r.profile.name} {r.verdict}" for r in readings if is_newest(r.profile))
    older = f" Only {listing(profile.name for profile in fine)} would." if fine else ""
    message = f"No {'current ' if fine else ''}engine would serve these files as trained: {failing}.{older}"
    return [Finding(Code.NO_ENGINE, message, severity)]
