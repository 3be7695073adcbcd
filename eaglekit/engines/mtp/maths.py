"""How one release runs an MTP head, or why eaglekit cannot say."""

from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.mtp.maths import AssistantMaths, Maths
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.mtp.rows import ASSISTANT_FAMILY, Row, fitting_rows, rows_of
from eaglekit.engines.reading import Attempt
from eaglekit.engines.releases.release import Release, matches
from eaglekit.findings import Code

_CYCLES = "starts again at the first module once it has run them all, and overwrites what that one cached."


def has_class(release: Release, head: Head) -> bool:
    return bool(fitting_rows(release, head, "class"))


def has_assistant(release: Release, model_type: str) -> bool:
    """Whether it serves Gemma 4's."""
    rows = rows_of(release.engine, "class")
    return any(row.covers(release, ASSISTANT_FAMILY) and matches(model_type, row.model_types) for row in rows)


def assistant_maths(release: Release, target: Target) -> AssistantMaths:
    """SGLang's class for the whole model counts positions from 1, and its assistant from 0."""
    return AssistantMaths(
        suppresses_tokens=release.engine == "vllm" and release.version >= (0, 23),
        lags=release.engine == "sglang" and "text_config" in target.config,
    )


def _rows(release: Release, head: Head, k: int) -> list[Row]:
    """Empty without a class."""
    classes = fitting_rows(release, head, "class")
    return classes + fitting_rows(release, head, "rule", k) if classes else []


def _maths(rows: list[Row]) -> Maths:
    return Maths(**{flag: is_on for row in rows for flag, is_on in row.maths.items()})


def _refusal(rows: list[Row]) -> str:
    return next((row.refuses for row in rows if row.refuses), "")


def _inexpressible(rows: list[Row], head: Head, k: int) -> str:
    cycles = _maths(rows).per_step and k > head.layer_count
    return next((row.unknown for row in rows if row.unknown), _CYCLES if cycles else "")


def served_maths(release: Release, head: Head, k: int) -> Maths | None:
    """None if it has no class, does not start with this k, or does what `Maths` cannot express."""
    rows = _rows(release, head, k)
    if not rows or _refusal(rows) or _inexpressible(rows, head, k):
        return None
    return _maths(rows)


def nearest_maths(release: Release, head: Head, k: int) -> Maths | None:
    """Also where the flags only come close. The verdict is then unknown."""
    rows = _rows(release, head, k)
    exact = [row for row in rows if not row.is_near]
    return _maths(rows) if rows and not (_refusal(rows) or _inexpressible(exact, head, k)) else None


def _fix(release: Release, head: Head, k: int, otherwise: str) -> str:
    fewer = next((steps for steps in range(k - 1, 0, -1) if served_maths(release, head, steps)), None)
    return f"Use a k of {fewer}. {otherwise}" if fewer else otherwise


def check_maths(attempt: Attempt, head: Head, k: int) -> None:
    """Says nothing of a release that has no class for the head."""
    release = attempt.release
    rows = _rows(release, head, k)
    if refusal := _refusal(rows):
        fix = _fix(release, head, k, "Another engine or release may take it as it is.")
        attempt.fails_to_start(Code.ENGINE_STEPS, refusal, fix=fix)
    elif predicate := _inexpressible(rows, head, k):
        fix = _fix(release, head, k, "The engine itself can measure it as it is.")
        attempt.is_not_covered(f"{predicate} eaglekit does not model that.", fix)
