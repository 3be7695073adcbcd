"""Read a baseline from a stored JSON report."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat

from eaglekit.engines.deployment import Inherited
from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.fields import Fields, read_record
from eaglekit.io.text import read_object
from eaglekit.measure.gates.baseline import REPORT_VERSION, Baseline
from eaglekit.measure.metrics import by_conversation
from eaglekit.migration import migrated_settings
from eaglekit.options import MOST_K
from eaglekit.trace.identity import INHERITED, Settings, is_in_range

_FIX = "Store one with `eaglekit validate --format json --output FILE`."
_Count = Annotated[int, Field(ge=0, lt=limits.DIMENSION)]
_Figure = Annotated[FiniteFloat, Field(ge=0, lt=limits.DIMENSION)]


class _Request(BaseModel):
    conversation: _Count
    drafts: _Count
    accepted: _Count
    stored_passes: _Count | None = Field(None, alias="passes")

    @property
    def passes(self) -> int:
        """Earlier reports counted every pass as a round."""
        return self.drafts if self.stored_passes is None else self.stored_passes


class _Counts(BaseModel):
    acceptance_length: _Figure | None = None


class _Acceptance(BaseModel):
    requests: list[_Request] = []
    position_rates: tuple[_Figure, ...] = ()
    by_context: dict[str, _Counts] = {}


class _Stopping(BaseModel):
    prompts: _Count
    available: int
    seed: int


class _StoredReport(BaseModel):
    """The parts that a comparison needs."""

    schema_version: int | None = None
    acceptance: _Acceptance = _Acceptance()
    stopping: _Stopping | None = None
    settings: dict[str, Any] = {}
    fingerprints: dict[str, str] = {}


class _Sampled(BaseModel):
    settings: Settings


def _inherited(settings: dict[str, Any], path: Path) -> Inherited:
    name, k = f"The baseline {path}", settings.get("k")
    sampling = {key: settings[key] for key in INHERITED if settings.get(key) is not None}
    stored = read_record(_Sampled, {"settings": sampling}, name=name, fix=_FIX).settings
    if not is_in_range(stored):
        raise EaglekitError(Code.BAD_FILE, f"{name} is damaged: a setting is out of range.", _FIX)
    is_possible = isinstance(k, int) and 0 < k <= MOST_K
    return Inherited(k=k if is_possible else None, settings=stored, sample_drafts=settings.get("sample_drafts") is True)


def read_baseline(path: Path) -> Baseline:
    values = read_object(path, limits.DATA_BYTES)
    if (Fields(values, str(path)).size("schema_version") or 0) > REPORT_VERSION:
        raise EaglekitError(Code.UNSUPPORTED, f"A newer eaglekit wrote the baseline {path}.", "Upgrade eaglekit.")
    report = read_record(_StoredReport, values, name=f"The baseline {path}", fix=_FIX)
    acceptance = report.acceptance
    if not report.schema_version or not any(request.passes for request in acceptance.requests):
        raise EaglekitError(Code.BAD_FILE, f"The baseline {path} holds no per-request measurement.", _FIX)
    settings, stopping = migrated_settings(report.settings), report.stopping
    return Baseline(
        path=path,
        settings=settings | ({"prompt_count": stopping.available} if stopping else {}),
        draw_seed=stopping.seed if stopping and stopping.prompts < stopping.available else None,
        inherited=_inherited(settings, path),
        fingerprints=report.fingerprints,
        pairs=by_conversation(acceptance.requests),
        position_rates=acceptance.position_rates,
        by_context={span: counts.acceptance_length for span, counts in acceptance.by_context.items()},
    )
