"""The trace format: one safetensors file with a target's answers, its hidden states, its embedding and its LM head."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveInt, field_validator

from eaglekit.drafters.mtp.assistant import lending_layers, lent_tensors
from eaglekit.drafters.spec.target import Adapter, Target, describe_target
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io import limits
from eaglekit.io.checksums import blank_seal, fill_seal
from eaglekit.io.fields import Fields, read_record
from eaglekit.io.formats.safetensors import read_safetensors, write_safetensors
from eaglekit.io.local import Folder
from eaglekit.io.tensors import FLOATS, Tensor, from_array
from eaglekit.io.text import Json, digest, parse_json
from eaglekit.migration import migrated_settings
from eaglekit.sampling import RANGES, Sampling, generation_defaults, out_of_range
from eaglekit.trace.checksums import DAMAGE_FIX, checked, checksums_of, damaged_trace
from eaglekit.trace.identity import Identity, is_in_range
from eaglekit.trace.records import Answer, Recording, Trace

VERSION = 1
_DESCRIPTION = "eaglekit.trace"
_CHECKSUMS = "eaglekit.checksums"  # by tensor, and of the description under its own key
_SEAL = "eaglekit.seal"
_EMBEDDING = "target.embed_tokens.weight"
_HEAD = "target.lm_head.weight"
_LENT = "lent."  # before the names of the target's tensors that an assistant needs
_OWN_SAMPLINGS = "sampling"  # `Identity.requests`, as compressed JSON: a schema often repeats in every request
# A recording's tensors, and what the file calls each.
_STORED_AS = {"tokens": "tokens", "hidden_states": "features", "probabilities": "chances", "positions": "positions"}


class StoredAdapter(BaseModel):
    base: str
    rank: PositiveInt


class StoredTarget(BaseModel):
    name: str
    config: dict[str, Any]
    modelopt: dict[str, Any] | None = None
    adapter: StoredAdapter | None = None
    generation: dict[str, Any] | None = None  # its sampling defaults


class PartDescription(BaseModel):
    """All that one batch of an unfinished recording has."""

    requests: list[Answer]

    @field_validator("requests")
    @classmethod
    def _are_possible(cls, answers: list[Answer]) -> list[Answer]:
        for answer in answers:
            if min(answer.prompt_tokens, answer.output_tokens) < 1 or min(answer.conversation, answer.turn) < 0:
                raise ValueError("a request has an impossible number or length")
            if (answer.acceptable_tokens or math.inf) < answer.output_tokens or (answer.fit and answer.fit.tokens < 1):
                raise ValueError("an answer has an impossible length")
        return answers


class Description(PartDescription):
    identity: Identity
    boundaries: tuple[int, ...]  # layer ids
    max_k: PositiveInt
    target: StoredTarget
    skipped: tuple[tuple[int, int], ...] = ()
    details: dict[str, Any] = {}

    @field_validator("identity", mode="before")
    @classmethod
    def _migrated(cls, identity: Any) -> Any:
        if isinstance(identity, dict) and isinstance(identity.get("settings"), dict):
            return identity | {"settings": migrated_settings(identity["settings"])}
        return identity

    @field_validator("identity")
    @classmethod
    def _has_possible_settings(cls, identity: Identity) -> Identity:
        settings = identity.settings
        if settings.dtype not in ("float32", "bfloat16", "float16"):
            raise ValueError("its dtype is unknown")
        if not is_in_range(settings):
            raise ValueError("a setting is out of range")
        return identity


class OwnSamplings(BaseModel):
    requests: dict[int, Sampling]

    @field_validator("requests")
    @classmethod
    def _are_in_range(cls, requests: dict[int, Sampling]) -> dict[int, Sampling]:
        if any(out_of_range(name, getattr(own, name)) for own in requests.values() for name in RANGES):
            raise ValueError("a setting is out of range")
        return requests


def _read_own_samplings(stored: Tensor, path: Path) -> dict[int, Json]:
    try:
        text = zlib.decompressobj().decompress(stored.array().tobytes(), limits.DATA_BYTES).decode()
    except (UnicodeError, zlib.error) as error:
        raise damaged_trace(path, "its requests' settings cannot be read") from error
    stated: Any = parse_json(text, path)
    whole = read_record(OwnSamplings, {"requests": stated}, name=f"The trace {path}", fix=DAMAGE_FIX).requests
    return {
        index: {name: value for name, value in asdict(own).items() if name in named}
        for (index, own), named in zip(whole.items(), stated.values(), strict=False)
    }


def _request_name(answer: Answer) -> str:
    return f"requests.{answer.conversation}.{answer.turn}"


def _write(path: Path, recordings: Iterable[Recording], *, described: Json, shared: Mapping[str, Tensor]) -> None:
    ordered = sorted(recordings, key=lambda recording: recording.answer.key)
    tensors = {}
    for recording in ordered:
        for part, stored_as in _STORED_AS.items():
            if tensor := getattr(recording, part):
                tensors[f"{_request_name(recording.answer)}.{stored_as}"] = tensor
    tensors |= shared
    requests = [asdict(recording.answer) for recording in ordered]
    description = json.dumps({"version": VERSION, "checksums": True, **described, "requests": requests})
    checksums = {name: checksums_of(name, tensor) for name, tensor in tensors.items()}
    checksums[_DESCRIPTION] = [digest(json.loads(description))]
    metadata = {_SEAL: blank_seal("trace"), _DESCRIPTION: description, _CHECKSUMS: json.dumps(checksums)}
    fill_seal(path, write_safetensors(path, tensors, metadata, mode=0o600))  # token ids are as private as their text


def write_part(path: Path, recordings: Iterable[Recording]) -> None:
    _write(path, recordings, described={}, shared={})


def _readable_defaults(target: Target) -> Json | None:
    with suppress(EaglekitError):  # it was recorded without them
        return target.sampling_defaults()
    return None


def write_trace(path: Path, trace: Trace) -> None:
    target = trace.target
    shared = {_EMBEDDING: target.require("embedding")}
    if target.require("head") is not shared[_EMBEDDING]:
        shared[_HEAD] = target.require("head")
    if not trace.lacking(lending_layers(target).values()):
        shared |= {_LENT + name: tensor for name, tensor in lent_tensors(target).items()}
    if requests := trace.identity.requests:
        shared[_OWN_SAMPLINGS] = from_array(np.frombuffer(zlib.compress(json.dumps(requests).encode()), np.uint8))
    described = {
        "identity": asdict(replace(trace.identity, requests={})),
        "boundaries": trace.layer_ids,
        "max_k": trace.max_k,
        "skipped": trace.skipped,
        "details": trace.details,
        "target": {
            "name": target.name,
            "config": target.config.values,
            "modelopt": target.quantization.modelopt if target.quantization else None,
            "adapter": {"base": target.adapter.base, "rank": target.adapter.rank} if target.adapter else None,
            "generation": _readable_defaults(target),
        },
    }
    _write(path, trace.recordings, described=described, shared=shared)


@dataclass(frozen=True, slots=True)
class _File:
    """A trace or a part of one, of a version that can be read."""

    path: Path
    description: Json
    tensors: Mapping[str, Tensor]
    checksums: object

    def checked_tensors(self) -> dict[str, Tensor]:
        path = self.path
        if self.checksums is None and "checksums" not in self.description:
            return {name: checked(tensor, None, path=path, name=name) for name, tensor in self.tensors.items()}
        parsed = None
        if isinstance(self.checksums, str):
            parsed = parse_json(self.checksums, f"The list of checksums in {path}")
        checksums = Fields({"checksums": parsed}, str(path)).section("checksums")
        if checksums.texts(_DESCRIPTION) != (digest(self.description),):
            raise damaged_trace(path, "its description does not match its checksum")
        if lost := sorted(checksums.values.keys() - self.tensors.keys() - {_DESCRIPTION}):
            raise damaged_trace(path, f"it lacks {listing(lost)}")
        return {
            name: checked(tensor, checksums.texts(name), path=path, name=name) for name, tensor in self.tensors.items()
        }


def _open(path: Path) -> _File:
    if not path.is_file():
        raise EaglekitError(Code.BAD_FILE, f"The trace {path} does not exist.", "Write it with `eaglekit record`.")
    tensors, metadata = read_safetensors(Folder(path.parent, (path.name,)), path.name)
    stored = metadata.get(_DESCRIPTION)
    description = parse_json(stored, path) if isinstance(stored, str) else None
    if not isinstance(description, dict):
        raise EaglekitError(Code.BAD_FILE, f"{path} is not a trace.", "Write one with `eaglekit record`.")
    if Fields(description, str(path)).required_size("version") > VERSION:
        raise EaglekitError(Code.UNSUPPORTED, f"A newer eaglekit wrote {path} (trace version).", "Upgrade eaglekit.")
    return _File(path=path, description=description, tensors=tensors, checksums=metadata.get(_CHECKSUMS))


def has_trace_header(path: Path) -> bool:
    with suppress(EaglekitError):
        return bool(_open(path))
    return False


def _recording(answer: Answer, tensors: Mapping[str, Tensor], path: Path) -> Recording:
    names = {part: f"{_request_name(answer)}.{stored_as}" for part, stored_as in _STORED_AS.items()}
    parts = {part: tensors[name] for part, name in names.items() if name in tensors}
    if not {"tokens", "hidden_states"} <= parts.keys():
        raise damaged_trace(path, f"the tensors of {_request_name(answer)} are missing")
    return Recording(answer, **parts)


def read_part(path: Path) -> list[Recording]:
    file = _open(path)
    tensors = file.checked_tensors()
    description = read_record(PartDescription, file.description, name=str(path), fix=DAMAGE_FIX)
    return [_recording(answer, tensors, path) for answer in description.requests]


def _has_form(tensor: Tensor | None, dtypes: Sequence[str], shape: tuple[int, ...]) -> bool:
    return tensor is not None and tensor.dtype in dtypes and tensor.shape == shape


def _fits(recording: Recording, trace: Trace) -> bool:
    prompt, output = recording.answer.prompt_tokens, recording.answer.output_tokens
    generated = output + trace.max_k - 1
    hidden_states = (len(trace.layer_ids), prompt + output - 2, trace.target.hidden_size)
    is_sampled = trace.has_probabilities and not trace.identity.sampling_of(recording.answer.conversation).greedy
    has_forms = (
        _has_form(recording.tokens, ["I32"], (prompt + generated,))
        and _has_form(recording.hidden_states, FLOATS, hidden_states)
        and (not is_sampled or _has_form(recording.probabilities, ["F32"], (generated,)))
        and (recording.positions is None or _has_form(recording.positions, ["I32"], (3, prompt)))
    )
    if not has_forms:
        return False
    tokens = recording.tokens.array()
    return bool(tokens.min() >= 0 and tokens.max() < trace.target.vocab_size)


def _is_whole(trace: Trace) -> bool:
    conversations = {recording.answer.conversation for recording in trace.recordings}
    skipped = {conversation for conversation, _ in trace.skipped if trace.identity.settings.skip_long_prompts}
    if not conversations or conversations | skipped != set(range(len(trace.identity.prompts))):
        return False
    return bool(trace.target.vocab_weight("embedding")) and all(
        _fits(recording, trace) for recording in trace.recordings
    )


def read_trace(path: Path) -> Trace:
    file = _open(path)
    tensors = file.checked_tensors()
    description = read_record(Description, file.description, name=f"The trace {path}", fix=DAMAGE_FIX)
    stored = description.target
    weights = {name: tensors[name] for name in (_EMBEDDING, _HEAD) if name in tensors}
    weights |= {name.removeprefix(_LENT): tensor for name, tensor in tensors.items() if name.startswith(_LENT)}
    config = Fields(stored.config, f"the target's config in {path}")
    target = describe_target(stored.name, config, lambda: weights, modelopt=stored.modelopt or None)
    revision = description.details.get("revision")
    target = replace(target, recorded_revision=revision if isinstance(revision, str) else None)
    if stored.generation is not None:
        target = replace(target, recorded_defaults=generation_defaults(Fields(stored.generation, str(path))))
    requests = _read_own_samplings(tensors[_OWN_SAMPLINGS], path) if _OWN_SAMPLINGS in tensors else {}
    trace = Trace(
        identity=replace(description.identity, requests=requests),
        layer_ids=description.boundaries,
        max_k=description.max_k,
        target=replace(target, adapter=Adapter(stored.adapter.base, stored.adapter.rank)) if stored.adapter else target,
        recordings=tuple(_recording(answer, tensors, path) for answer in description.requests),
        skipped=description.skipped,
        details=description.details,
        name=str(path),
    )
    if not _is_whole(trace):
        raise damaged_trace(path, "its tensors do not match its description")
    return trace
