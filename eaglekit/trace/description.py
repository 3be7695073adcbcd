"""What a trace says about itself in JSON, checked as it is read."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from eaglekit.drafters.spec.target import Adapter, Target, describe_target
from eaglekit.findings import EaglekitError
from eaglekit.io import limits
from eaglekit.io.fields import Fields, read_record
from eaglekit.io.tensors import Tensor, from_array
from eaglekit.io.text import Json, parse_json
from eaglekit.sampling import RANGES, Sampling, generation_defaults, out_of_range
from eaglekit.trace.checksums import DAMAGE_FIX, damaged_trace
from eaglekit.trace.identity import Identity, is_in_range
from eaglekit.trace.records import Trace

Record = TypeVar("Record")


def read_as(kind: type[Record], values: object, name: str) -> Record:
    return read_record(kind, values, name=f"The trace {name}", fix=DAMAGE_FIX)


def packed(values: object) -> Tensor:
    """JSON that is too long for the header, compressed."""
    return from_array(np.frombuffer(zlib.compress(json.dumps(values).encode()), np.uint8))


def unpacked(stored: Tensor, name: str) -> Any:
    try:
        text = zlib.decompressobj().decompress(stored.array().tobytes(), limits.DATA_BYTES).decode()
    except (UnicodeError, zlib.error) as error:
        raise damaged_trace(name, "its description cannot be read") from error
    return parse_json(text, name)


@dataclass(frozen=True, slots=True)
class StoredAdapter:
    base: str
    rank: int


@dataclass(frozen=True, slots=True)
class StoredTarget:
    name: str
    config: Json
    modelopt: Json | None = None
    adapter: StoredAdapter | None = None
    generation: Json | None = None  # its sampling defaults


@dataclass(frozen=True, slots=True)
class Description:
    identity: Identity
    boundaries: tuple[int, ...]  # layer ids
    max_k: int
    target: StoredTarget
    skipped: tuple[tuple[int, int], ...] = ()
    details: Json = field(default_factory=dict)
    samplings: tuple[tuple[Json, tuple[int, ...]], ...] = ()  # `Identity.requests`: each with its conversations
    has_weights: bool = True  # the target's embedding and LM head

    def __post_init__(self) -> None:
        settings, adapter = self.identity.settings, self.target.adapter
        if settings.dtype not in ("float32", "bfloat16", "float16"):
            raise ValueError("its dtype is unknown")
        if not is_in_range(settings) or not 0 < self.max_k < limits.DIMENSION or (adapter and adapter.rank < 1):
            raise ValueError("a setting is out of range")

    def own_samplings(self, name: str) -> dict[int, Json]:
        requests: dict[int, Json] = {}
        for stated, conversations in self.samplings:
            whole = read_as(Sampling, stated, name)
            if any(out_of_range(setting, getattr(whole, setting)) for setting in RANGES):
                raise damaged_trace(name, "a setting is out of range")
            own = {setting: getattr(whole, setting) for setting in Sampling.__dataclass_fields__ if setting in stated}
            requests |= dict.fromkeys(conversations, own)
        return dict(sorted(requests.items()))

    def recorded_target(self, weights: Mapping[str, Tensor], name: str) -> Target:
        stored, revision = self.target, self.details.get("revision")
        config = Fields(stored.config, f"the target's config in {name}")
        return replace(
            describe_target(stored.name, config, lambda: weights, modelopt=stored.modelopt or None),
            adapter=Adapter(stored.adapter.base, stored.adapter.rank) if stored.adapter else None,
            recorded_revision=revision if isinstance(revision, str) else None,
            recorded_defaults=None
            if stored.generation is None
            else generation_defaults(Fields(stored.generation, name)),
        )


def _readable_defaults(target: Target) -> Json | None:
    with suppress(EaglekitError):  # it was recorded without them
        return target.sampling_defaults()
    return None


def describe(trace: Trace, *, has_weights: bool) -> Description:
    target, conversations = trace.target, defaultdict(list)
    for conversation, own in trace.identity.requests.items():
        conversations[json.dumps(own)].append(conversation)
    return Description(
        identity=replace(trace.identity, requests={}),
        boundaries=trace.layer_ids,
        max_k=trace.max_k,
        target=StoredTarget(
            name=target.name,
            config=dict(target.config.values),
            modelopt=target.quantization.modelopt if target.quantization else None,
            adapter=StoredAdapter(target.adapter.base, target.adapter.rank) if target.adapter else None,
            generation=_readable_defaults(target),
        ),
        skipped=trace.skipped,
        details=dict(trace.details),
        samplings=tuple((json.loads(own), tuple(its)) for own, its in conversations.items()),
        has_weights=has_weights,
    )
