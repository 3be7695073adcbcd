"""The trace format: one safetensors file with a target's answers, its features, and its two tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eaglekit.decode.counters import Answer
from eaglekit.decode.settings import Identity, Settings
from eaglekit.decode.trace_checks import checked, checksums_of, damaged_trace
from eaglekit.drafter import FINAL
from eaglekit.files.dtypes import FLOATS
from eaglekit.files.fields import Fields
from eaglekit.files.safetensors import read_safetensors, write_safetensors
from eaglekit.files.source import Folder
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import digest, parse_json
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.target import Target, describe_target

VERSION = 1
_KEY = "eaglekit.trace"
_CHECKSUMS = "eaglekit.checksums"  # by tensor, and of the description under `_KEY`
_EMBEDDING, _HEAD = "target.embed_tokens.weight", "target.lm_head.weight"
_PARTS = ("tokens", "features", "chances", "positions")


@dataclass(frozen=True, slots=True)
class Recording:
    """With P prompt tokens, A output tokens and a lookahead of K."""

    answer: Answer
    tokens: Tensor  # [P + A + K - 1]: generated through the stop token, since engines count before they truncate
    features: Tensor  # [boundaries, P + A - 2, width]: every slot from which a round can start, and those before
    chances: Tensor | None = None  # [A + K - 1]: the probability with which each token was sampled
    positions: Tensor | None = None  # [3, P]: multimodal positions of the prompt

    def verify(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.features.read(row, row + 1)
        for tensor in filter(None, (self.tokens, self.chances, self.positions)):
            tensor.array()


@dataclass(frozen=True, slots=True)
class Trace:
    identity: Identity
    boundaries: tuple[int, ...]
    max_k: int
    target: Target
    recordings: tuple[Recording, ...]
    details: Mapping[str, object]  # for reports: the target's revision, the prompts' name, versions
    name: str = ""  # its file, for messages

    def lacking(self, boundaries: Iterable[int]) -> list[int]:
        return sorted(set(boundaries) - set(self.boundaries))

    def verify(self, boundaries: Iterable[int]) -> None:
        """Raise now what reading the answers at these boundaries would raise later."""
        rows = [self.boundaries.index(boundary) for boundary in set(boundaries)]
        for recording in self.recordings:
            recording.verify(rows)

    def first(self, conversations: int) -> "Trace":
        identity = replace(self.identity, prompts=self.identity.prompts[:conversations])
        kept = tuple(recording for recording in self.recordings if recording.answer.conversation < conversations)
        return replace(self, identity=identity, recordings=kept)


def boundary_names(boundaries: Iterable[int]) -> str:
    return listing(("the final state" if boundary == FINAL else boundary for boundary in boundaries), 12)


def _prefix(answer: Answer) -> str:
    return f"requests.{answer.conversation}.{answer.turn}."


def write_recordings(
    path: Path, recordings: Iterable[Recording], header: Mapping[str, object], tables: Mapping[str, Tensor]
) -> None:
    ordered = sorted(recordings, key=lambda recording: recording.answer.key)
    tensors = {
        _prefix(recording.answer) + part: tensor
        for recording in ordered
        for part in _PARTS
        if (tensor := getattr(recording, part))
    }
    tensors |= tables
    requests = [asdict(recording.answer) for recording in ordered]
    description = json.dumps({"version": VERSION, "checksums": True, **header, "requests": requests})
    checksums = {name: checksums_of(name, tensor) for name, tensor in tensors.items()}
    checksums[_KEY] = [digest(json.loads(description))]
    write_safetensors(path, tensors, {_KEY: description, _CHECKSUMS: json.dumps(checksums)})


def write_trace(path: Path, trace: Trace) -> None:
    target = trace.target
    embedding, head = target.require("embedding"), target.require("head")
    header = {
        "identity": asdict(trace.identity),
        "boundaries": trace.boundaries,
        "max_k": trace.max_k,
        "details": trace.details,
        "target": {
            "name": target.name,
            "config": target.config.values,
            "modelopt": target.quantization.modelopt if target.quantization else None,
        },
    }
    write_recordings(
        path, trace.recordings, header, {_EMBEDDING: embedding} | ({} if head is embedding else {_HEAD: head})
    )


def _answer(fields: Fields) -> Answer:
    return Answer(
        fields.integer("conversation") or 0,
        fields.integer("turn") or 0,
        fields.text("category") or "",
        fields.integer("images") or 0,
        fields.required_size("prompt_tokens"),
        fields.required_size("output_tokens"),
        fields.text("question"),
        fields.texts("pieces"),
    )


def _open(path: Path) -> tuple[Fields, dict[str, Tensor], dict[str, object]]:
    """The description, the tensors as they are stored, and the file's metadata."""
    if not path.is_file():
        raise EaglekitError(Code.BAD_FILE, f"The trace {path} does not exist.", "Write it with `eaglekit record`.")
    tensors, metadata = read_safetensors(Folder(path.parent, (path.name,)), path.name)
    header = parse_json(metadata[_KEY], path) if isinstance(metadata.get(_KEY), str) else None
    if not isinstance(header, dict) or not isinstance(header.get("requests"), list):
        raise EaglekitError(Code.BAD_FILE, f"{path} is not a trace.", "Write one with `eaglekit record`.")
    fields = Fields(header, str(path))
    if fields.required_size("version") > VERSION:
        raise EaglekitError(Code.UNSUPPORTED, f"A newer eaglekit wrote {path} (trace version).", "Upgrade eaglekit.")
    return fields, tensors, metadata


def has_trace_header(path: Path) -> bool:
    with suppress(EaglekitError):
        return bool(_open(path))
    return False


def _checked(path: Path, header: Fields, tensors: Mapping[str, Tensor], stored: object) -> dict[str, Tensor]:
    if stored is None and "checksums" not in header:
        return {name: checked(path, name, tensor, None) for name, tensor in tensors.items()}
    parsed = parse_json(stored, f"The list of checksums in {path}") if isinstance(stored, str) else None
    checksums = Fields({"checksums": parsed}, str(path)).section("checksums")
    if checksums.texts(_KEY) != (digest(header.values),):
        raise damaged_trace(path, "its description does not match its checksum")
    if lost := sorted(checksums.values.keys() - tensors.keys() - {_KEY}):
        raise damaged_trace(path, f"it lacks {listing(lost)}")
    return {name: checked(path, name, tensor, checksums.texts(name)) for name, tensor in tensors.items()}


def read_recordings(path: Path) -> tuple[list[Recording], Fields, dict[str, Tensor]]:
    fields, stored, metadata = _open(path)
    tensors = _checked(path, fields, stored, metadata.get(_CHECKSUMS))
    recordings = []
    for entry in fields.values["requests"]:
        answer = _answer(Fields({"request": entry}, str(path)).section("request"))
        tokens, features, chances, positions = (tensors.get(_prefix(answer) + part) for part in _PARTS)
        if not tokens or not features:
            raise damaged_trace(path, f"the tensors of {_prefix(answer)[:-1]} are missing")
        recordings.append(Recording(answer, tokens, features, chances, positions))
    return recordings, fields, tensors


def _settings(fields: Fields) -> Settings:
    if fields.text("dtype") not in ("float32", "bfloat16", "float16"):
        raise fields.missing("dtype")
    return Settings(
        fields.required_size("max_new_tokens"),
        fields.number("temperature") or 0.0,
        fields.positive("top_p") or 1.0,
        fields.integer("top_k") or 0,
        abs(int(fields.values["seed"])) if type(fields.values.get("seed")) is int else 0,
        fields.text("dtype") or "",
        fields.text("system"),
        dict(fields.section("template_options").values),
        bool(fields.flag("all_turns")),
        dict(fields.section("hf_overrides").values),
    )


def _texts(fields: Fields) -> dict[str, str]:
    return {name: fields.text(name) or "" for name in fields.values}


def _fits(recording: Recording, trace: Trace) -> bool:
    prompt, output = recording.answer.prompt_tokens, recording.answer.output_tokens
    generated, chances, positions = output + trace.max_k - 1, recording.chances, recording.positions
    return (
        0 <= recording.answer.conversation < len(trace.identity.prompts)
        and recording.answer.turn >= 0
        and (recording.tokens.dtype, recording.tokens.shape) == ("I32", (prompt + generated,))
        and recording.features.dtype in FLOATS
        and recording.features.shape == (len(trace.boundaries), prompt + output - 2, trace.target.width)
        and (
            trace.identity.settings.greedy or bool(chances and (chances.dtype, chances.shape) == ("F32", (generated,)))
        )
        and (not positions or (positions.dtype, positions.shape) == ("I32", (3, prompt)))
        and 0 <= (tokens := recording.tokens.array()).min() <= tokens.max() < trace.target.vocabulary
    )


def read_trace(path: Path) -> Trace:
    recordings, header, tensors = read_recordings(path)
    identity, stored = header.section("identity"), header.section("target")
    tables = {name: tensors[name] for name in (_EMBEDDING, _HEAD) if name in tensors}
    config = Fields(stored.section("config").values, f"the target's config in {path}")
    modelopt = dict(stored.section("modelopt").values) or None
    trace = Trace(
        Identity(
            identity.text("target") or "",
            identity.text("tokenizer") or "",
            identity.texts("prompts"),
            _settings(identity.section("settings")),
            _texts(identity.section("files")) if identity.values.get("files") is not None else None,
            identity.text("code") or "",
            _texts(identity.section("aliases")),
        ),
        header.integers("boundaries"),
        header.required_size("max_k"),
        describe_target(stored.text("name") or "", config, lambda: tables, modelopt=modelopt),
        tuple(recordings),
        header.section("details").values,
        str(path),
    )
    whole = {recording.answer.conversation for recording in recordings} == set(range(len(trace.identity.prompts)))
    if not (recordings and whole and trace.target.table("embedding") and all(_fits(r, trace) for r in recordings)):
        raise damaged_trace(path, "its tensors do not match its description")
    return trace


def mismatch(what: str, recorded: object, given: object) -> EaglekitError:
    message = f"The trace does not match the {what}: it was recorded with {recorded}, not {given}."
    return EaglekitError(Code.TRACE_MISMATCH, message, "Record it again, or leave that option out.")


def check_coverage(trace: Trace, boundaries: Sequence[int], depth: int) -> None:
    if lacking := trace.lacking(boundaries):
        raise EaglekitError(
            Code.TRACE_MISMATCH,
            f"The drafter taps {boundary_names(lacking)}, which the trace lacks; "
            f"the boundaries of {trace.name} are {boundary_names(trace.boundaries)}.",
            "Record it again with this --draft, or with --taps all.",
        )
    if depth > trace.max_k:
        message = f"The trace {trace.name} was recorded for k up to {trace.max_k}, not {depth}."
        raise EaglekitError(Code.TRACE_MISMATCH, message, f"Record it again with --max-k {depth}.")
