"""The record of a finding, its stable codes, and the error raised when a command cannot run."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

Severity = Literal["error", "warning", "info"]

_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "EAGLEKIT_SERVER_KEY")
# An address that was taken for a path has lost a slash.
_SECRET_PATTERNS = (
    r"(?P<before>\b)hf_[a-z0-9]{30,}",
    r"(?P<before>\w://?)[^/\s@]{1,2000}(?=@)",  # an address's user
    r"""(?P<before>(\w:/|\bhf:)[^\s?#]{1,2000}[?#])\S*[^\s.,:;)'"]""",  # its query
)


class Code(StrEnum):
    """Never renumbered or reused. `rules.toml` explains each."""

    BAD_OPTION = "EK001"
    BAD_FILE = "EK002"
    HUB = "EK003"
    BAD_OUTPUT = "EK004"
    UNSUPPORTED = "EK005"
    AMBIGUOUS_LAYOUT = "EK006"
    TRACE_MISMATCH = "EK007"
    RUN_FAILED = "EK008"
    OPTION_UNUSED = "EK009"
    RELEASE_NOT_COVERED = "EK010"
    FIELD_UNUSED = "EK011"
    PROMPTS_SKIPPED = "EK012"
    SERVER_UNCONFIRMED = "EK013"
    MEMORY_LIMIT = "EK014"
    SELF_CHECK = "EK015"

    TENSOR_MISSING = "EK101"
    TENSOR_UNKNOWN = "EK102"
    TENSOR_SHAPE = "EK103"
    NOT_FINITE = "EK104"
    CONFIG_CONTRADICTED = "EK105"
    LAYER_COUNT = "EK106"
    VALUE_ASSUMED = "EK107"
    CONFIG_EDITED = "EK108"
    UNTRAINED = "EK109"
    NORM_MISSING = "EK110"
    TWO_SETS_OF_WEIGHTS = "EK111"
    SOURCE_DIFFERS = "EK112"
    MTP_HEAD_MISSING = "EK113"
    MTP_OTHER_HEAD = "EK114"

    HEAD_MISSING = "EK201"
    MAP_MISSING = "EK202"
    MAP_ABSOLUTE = "EK203"
    MAP_INVALID = "EK204"
    TIED_HEAD = "EK205"
    OWN_EMBEDDING = "EK206"
    EMBEDDING_MISSING = "EK207"

    WRONG_TARGET = "EK301"
    TAPS_INVALID = "EK302"
    VOCABULARY_PADDED = "EK303"
    FOREIGN_ANSWERS = "EK304"
    MASK_TOKEN = "EK305"
    BLOCK_SIZE = "EK306"
    WINDOW_EDGE = "EK307"
    OTHER_TOKENIZER = "EK308"

    ARCHITECTURE = "EK401"
    ENGINE_TENSOR = "EK402"
    UNINITIALISED = "EK403"
    ENGINE_TAPS = "EK404"
    UNTAPPABLE = "EK405"
    ENGINE_ROPE = "EK406"
    ENGINE_OPTION = "EK407"
    ENGINE_BIAS = "EK408"
    TABLE_REPLACED = "EK409"
    ENGINE_MAP = "EK410"
    CONTEXT = "EK411"
    QUANTIZATION_SCOPE = "EK412"
    KV_GEOMETRY = "EK413"
    METHOD_GUESSED = "EK414"
    IMAGE_TOKEN = "EK415"
    ENGINE_CONFIG = "EK416"
    NO_ENGINE = "EK417"
    NO_PIPELINE = "EK418"
    ENGINE_VOCABULARY = "EK419"
    NO_SHARED_TABLES = "EK420"
    NO_ADAPTER = "EK421"
    NOT_COVERED = "EK422"
    ENGINE_SAMPLING = "EK423"
    ENGINE_CACHE = "EK424"
    ENGINE_STEPS = "EK425"
    FLOAT16 = "EK426"

    CANNOT_CONVERT = "EK501"
    LOSSY = "EK502"
    NOT_FOR_THE_HUB = "EK503"

    NOT_ACCEPTED = "EK601"
    BELOW_FLOOR = "EK602"
    REGRESSION = "EK603"
    UNDECIDED = "EK604"
    OUTPUT_DIFFERS = "EK605"
    SERVER_DIFFERS = "EK606"
    SLOWER = "EK607"
    IMPRECISE = "EK608"

    BETTER_READING = "EK701"
    OUTSIDE_VOCABULARY = "EK702"
    MAP_STALE = "EK703"
    NO_READING_HELPS = "EK704"
    NEVER_TRAINED = "EK705"
    OTHER_TARGET = "EK706"
    UNFAMILIAR_TEXT = "EK707"


class Remedy(StrEnum):
    """The command that deals with a finding. Next steps follow from these, never from the words of a fix."""

    CONVERT = "convert"
    CONVERT_WITH_OVERLAY = "convert-with-overlay"
    DIAGNOSE = "diagnose"


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong or worth knowing. A report fills an empty `fix` and `consequence` from the catalogue."""

    code: Code
    message: str
    severity: Severity = "error"
    expected: str | None = None
    found: str | None = None
    consequence: str = ""
    fix: str = ""
    engine: str | None = None
    # An engine's finding in its parts, so that a renderer can say it once for several engines.
    predicate: str | None = None  # the message after the engine's name
    verdict: str | None = None
    gone_from: str | None = None  # the engine's first release from which on it no longer applies
    undecided: bool = False  # an error that says what is not known, not what is wrong; it exits 2
    remedy: Remedy | None = None


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def failures(findings: Iterable[Finding]) -> list[Finding]:
    """The errors that are certain."""
    return [finding for finding in errors(findings) if not finding.undecided]


def as_warning(finding: Finding) -> Finding:
    """For an error that the result does not rest on."""
    return replace(finding, severity="warning", undecided=False) if finding.severity == "error" else finding


def as_undecided(finding: Finding) -> Finding:
    """For an error that rests on something unknown."""
    return replace(finding, undecided=finding.severity == "error")


def listing(names: Iterable[object], most: int = 6) -> str:
    """Join names for a message, counting those past `most`."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def redacted(text: str) -> str:
    """Without access tokens, which an address or another library's message may hold."""
    for secret in (os.environ.get(name, "").strip() for name in _SECRET_VARIABLES):
        text = text.replace(secret, "[redacted]") if len(secret) >= 8 else text
    for pattern in _SECRET_PATTERNS:
        text = re.sub(pattern, r"\g<before>[redacted]", text, flags=re.IGNORECASE)
    return text


class EaglekitError(Exception):
    """A command could not run, or could not decide. `finding` names the cause and the remedy."""

    def __init__(self, code: Code, message: str, fix: str = "") -> None:
        message = redacted(message)
        super().__init__(code, message, fix)
        self.finding = Finding(code, message, fix=fix)

    def __str__(self) -> str:
        return f"{self.finding.message} {self.finding.fix}".strip()


@contextmanager
def naming(name: object, *others: object) -> Iterator[None]:
    """Put a file's name before any refusal that names neither it nor one of the `others`."""
    try:
        yield
    except EaglekitError as error:
        message = error.finding.message
        if not any(str(each) in message for each in (name, *others) if each):
            error.finding = replace(error.finding, message=redacted(f"{name}: {message}"))
        raise


def os_failure(error: OSError) -> EaglekitError:
    cause = error.strerror or str(error) or type(error).__name__
    message = f"{cause}: {error.filename}." if error.filename else f"{cause}."
    return EaglekitError(Code.BAD_FILE, message, "Check the path, its permissions and the disk.")


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except (EaglekitError, BrokenPipeError):
        raise
    except Exception as error:
        if os.environ.get("EAGLEKIT_DEBUG"):
            raise
        if isinstance(error, OSError) and error.strerror:
            raise os_failure(error) from error
        message = f"Unexpected {type(error).__name__}: {' '.join(str(error).split()):.500}"
        raise EaglekitError(Code.RUN_FAILED, message) from error
