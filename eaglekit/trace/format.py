"""The trace format: one safetensors file with a target's answers, its hidden states, its embedding and its LM head."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from eaglekit.drafters.mtp.assistant import lending_layers, lent_tensors
from eaglekit.findings import EaglekitError
from eaglekit.io.tensors import Array, Tensor
from eaglekit.io.text import Json
from eaglekit.trace import int8, version1
from eaglekit.trace.beginnings import rounding_of
from eaglekit.trace.checksums import damaged_trace
from eaglekit.trace.container import Container, open_container, write_container
from eaglekit.trace.description import Description, describe, packed, read_as, unpacked
from eaglekit.trace.reading import MISFIT, StoredRecordings
from eaglekit.trace.records import Recording, Trace
from eaglekit.trace.writing import request_tensors

_EMBEDDING = "target.embed_tokens.weight"
_HEAD = "target.lm_head.weight"
_LENT = "lent."  # before the names of the target's tensors that an assistant needs
_LISTS = "lists"  # the fields of the description that grow with the requests


def write_part(path: Path, recordings: Iterable[Recording], features: str = "exact") -> None:
    """One batch of an unfinished recording. Here the hidden states take the form that they keep in the trace."""
    if features == "int8":
        recordings = [replace(each, hidden_states=int8.quantized(each.hidden_states)) for each in recordings]
    write_container(path, *request_tensors(recordings, tolerance=0))


def read_part(path: Path) -> list[Recording]:
    file = open_container(path)
    if file.version == 1:
        return list(version1.recordings(file, version1.checked_tensors(file)))
    return list(StoredRecordings(file, file.checked_tensors()))


def _weights(trace: Trace) -> dict[str, Tensor]:
    target = trace.target
    weights = {_EMBEDDING: target.require("embedding")}
    if target.require("head") is not weights[_EMBEDDING]:
        weights[_HEAD] = target.require("head")
    if not trace.lacking(lending_layers(target).values()):
        weights |= {_LENT + name: tensor for name, tensor in lent_tensors(target).items()}
    return weights


def write_trace(path: Path, trace: Trace, *, with_weights: bool = True) -> None:
    """Without the target's weights, it replays only beside the target."""
    weights = _weights(trace) if with_weights else {}
    described, tensors, features = request_tensors(trace.recordings, rounding_of(trace))
    description = describe(trace, has_weights=with_weights)
    lists = {"prompts": trace.identity.prompts, "skipped": description.skipped, "samplings": description.samplings}
    described |= asdict(
        replace(description, identity=replace(description.identity, prompts=()), skipped=(), samplings=())
    )
    write_container(path, described, tensors | weights | {_LISTS: packed(lists)}, features)


def has_trace_header(path: Path) -> bool:
    with suppress(EaglekitError):
        return bool(open_container(path))
    return False


def _description(file: Container, tensors: Mapping[str, Tensor]) -> Json:
    lists = unpacked(tensors[_LISTS], file.name) if _LISTS in tensors else None
    identity = file.description.get("identity")
    if not (isinstance(lists, dict) and isinstance(identity, dict)):
        raise damaged_trace(file.name, "it is only a part of a recording")
    return file.description | lists | {"identity": identity | {"prompts": lists.get("prompts")}}


def _assembled(file: Container, values: Json, tensors: Mapping[str, Tensor], recordings: Sequence[Recording]) -> Trace:
    description = read_as(Description, values, file.name)
    weights = {name: tensors[name] for name in (_EMBEDDING, _HEAD) if name in tensors}
    weights |= {name.removeprefix(_LENT): tensor for name, tensor in tensors.items() if name.startswith(_LENT)}
    target = description.recorded_target(weights, file.name)
    if description.has_weights and not target.vocab_weight("embedding"):
        raise damaged_trace(file.name, MISFIT)
    return Trace(
        identity=replace(description.identity, requests=description.own_samplings(file.name)),
        layer_ids=description.boundaries,
        max_k=description.max_k,
        target=target,
        recordings=recordings,
        skipped=description.skipped,
        details=description.details,
        name=file.name,
        bytes=file.bytes,
    )


def _has_every_prompt(trace: Trace, answered: Iterable[int]) -> bool:
    conversations = set(answered)
    skipped = {conversation for conversation, _ in trace.skipped if trace.identity.settings.skip_long_prompts}
    return bool(conversations) and conversations | skipped == set(range(len(trace.identity.prompts)))


def _are_sampled(trace: Trace, conversations: Array) -> Array:
    identity = trace.identity
    is_greedy = identity.settings.sampling.greedy
    others = [index for index, own in identity.requests.items() if "temperature" in own]
    others = [index for index in others if identity.sampling_of(index).greedy != is_greedy]
    are_sampled: Array = np.isin(conversations, others) == is_greedy
    return are_sampled


def _fit(recordings: StoredRecordings, trace: Trace) -> bool:
    index = recordings.table
    generated = index["output_tokens"].astype(np.int64) + trace.max_k - 1
    sampled = _are_sampled(trace, index["conversation"]) & trace.has_probabilities
    return bool(
        (len(recordings.layers), recordings.hidden_size) == (len(trace.layer_ids), trace.target.hidden_size)
        and (index["tokens"] == index["prompt_tokens"] + generated).all()
        and (index["probabilities"] == generated)[sampled].all()
        and _has_every_prompt(trace, index["conversation"].tolist())
    )


def read_trace(place: str | os.PathLike[str]) -> Trace:
    """A path, or an address on the Hub."""
    file = open_container(place)
    if file.version == 1:
        tensors = version1.checked_tensors(file)
        trace = _assembled(file, version1.description(file, tensors), tensors, version1.recordings(file, tensors))
        is_whole = _has_every_prompt(trace, (answer.conversation for answer in trace.answers))
        is_whole = is_whole and all(version1.fits(recording, trace) for recording in trace.recordings)
    else:
        tensors = file.checked_tensors()
        recordings = StoredRecordings(file, tensors)
        trace = _assembled(file, _description(file, tensors), tensors, recordings)
        recordings.vocab_size = trace.target.vocab_size
        is_whole = _fit(recordings, trace)
    if not is_whole:
        raise damaged_trace(file.name, MISFIT)
    return trace
