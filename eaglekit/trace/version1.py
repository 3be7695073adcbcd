"""Version 1 of the format had tensors for each request, and listed the requests in its header."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from eaglekit.io.tensors import FLOATS, Array, Tensor
from eaglekit.io.text import Json
from eaglekit.migration import damage_by_value, migrated_settings
from eaglekit.trace.checksums import Check, against, checked, damaged_trace
from eaglekit.trace.container import Container
from eaglekit.trace.description import read_as, unpacked
from eaglekit.trace.records import Answer, Recording, Trace

_OWN_SAMPLINGS = "sampling"
# A recording's tensors, and what the file calls each.
_STORED_AS = {"tokens": "tokens", "hidden_states": "features", "probabilities": "chances", "positions": "positions"}


@dataclass(frozen=True, slots=True)
class _Listed:
    requests: tuple[Answer, ...]

    def __post_init__(self) -> None:
        for answer in self.requests:
            if min(answer.prompt_tokens, answer.output_tokens) < 1 or min(answer.conversation, answer.turn) < 0:
                raise ValueError("a request has an impossible number or length")
            if (answer.acceptable_tokens or math.inf) < answer.output_tokens or (answer.fit and answer.fit.tokens < 1):
                raise ValueError("an answer has an impossible length")


def _check_values(trace: str, name: str, _section: int, blocks: Iterable[Array]) -> None:
    if damage := damage_by_value(blocks, is_hidden_states=name.endswith(".features")):
        raise damaged_trace(trace, f"{name} {damage}")


def checked_tensors(file: Container) -> dict[str, Tensor]:
    """Hidden states had a checksum for each layer, and any other tensor one in all. The first release wrote none."""
    checksums = None if file.stated_checksums is None and "checksums" not in file.description else file.checksums()
    tensors = {}
    for name, tensor in file.tensors.items():
        check: Check = partial(_check_values, file.name, name)
        if checksums is not None:
            check = against(checksums.texts(name), tensor, trace=file.name, name=name)
        tensors[name] = checked(tensor, check, 1 if name.endswith(".features") else max(1, tensor.rows))
    return tensors


def recordings(file: Container, tensors: Mapping[str, Tensor]) -> tuple[Recording, ...]:
    found = []
    for answer in sorted(read_as(_Listed, file.description, file.name).requests, key=lambda answer: answer.key):
        request = f"requests.{answer.conversation}.{answer.turn}"
        parts = {
            part: tensors[name] for part, stored in _STORED_AS.items() if (name := f"{request}.{stored}") in tensors
        }
        if not {"tokens", "hidden_states"} <= parts.keys():
            raise damaged_trace(file.name, f"the tensors of {request} are missing")
        found.append(Recording(answer, **parts | {"hidden_states": replace(parts["hidden_states"], location=None)}))
    return tuple(found)


def description(file: Container, tensors: Mapping[str, Tensor]) -> Json:
    """In today's form."""
    values, identity = dict(file.description), file.description.get("identity")
    if isinstance(identity, dict) and isinstance(identity.get("settings"), dict):
        values["identity"] = identity | {"settings": migrated_settings(identity["settings"])}
    own = unpacked(tensors[_OWN_SAMPLINGS], file.name) if _OWN_SAMPLINGS in tensors else {}
    if not isinstance(own, dict) or not all(key.isdecimal() and len(key) < 12 for key in own):
        raise damaged_trace(file.name, "its requests' settings cannot be read")
    return values | {"samplings": [[stated, [int(conversation)]] for conversation, stated in own.items()]}


def _has_form(tensor: Tensor | None, dtypes: Sequence[str], shape: tuple[int, ...]) -> bool:
    return tensor is not None and tensor.dtype in dtypes and tensor.shape == shape


def fits(recording: Recording, trace: Trace) -> bool:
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
