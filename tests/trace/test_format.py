"""The file of a trace: any number of requests, damage that always shows, and an index that is not trusted."""

import json
import shutil
import stat
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Decoding, EaglekitError, Prompts
from eaglekit.io.checksums import sealed_kind
from eaglekit.io.tensors import from_array
from eaglekit.trace import checksums, reading
from eaglekit.trace.container import open_container, write_container
from eaglekit.trace.description import packed, unpacked
from eaglekit.trace.format import read_part, read_trace, write_part, write_trace
from eaglekit.trace.index import LINE
from eaglekit.trace.records import Likelihood
from tests.support import targets
from tests.support.traces import made_recording, made_trace
from tests.support.zoo import NEW_TOKENS, counters, runtime

REQUESTS = [[*range(20), 30, 31, 32], [*range(20), 40, 41, 42, 43], [5, 6]]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "trace"
    write_trace(path, made_trace([made_recording(index, tokens) for index, tokens in enumerate(REQUESTS)]))
    return path


def everything(path):
    trace = read_trace(path)
    arrays = [tensor.array() for each in trace.recordings for tensor in (each.tokens, each.hidden_states)]
    arrays += [tensor.array() for tensor in trace.target.tensors().values()]
    return trace.identity, trace.answers, [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def header_bytes(path):
    return int.from_bytes(path.read_bytes()[:8], "little")


def test_the_header_and_the_work_of_opening_do_not_grow_with_the_requests(small, tmp_path, monkeypatch):
    one = made_recording(0, [1, 2, 3])
    trace = made_trace([replace(one, answer=replace(one.answer, conversation=index)) for index in range(5000)])
    own = {index: {"max_new_tokens": 1 + index % 7} for index in range(0, 5000, 2)}
    write_trace(tmp_path / "many", replace(trace, identity=replace(trace.identity, requests=own)))
    assert header_bytes(tmp_path / "many") < header_bytes(small) + 200
    made, make = [], reading.Recording
    monkeypatch.setattr(reading, "Recording", lambda **parts: made.append(parts) or make(**parts))
    many = read_trace(tmp_path / "many")
    assert (len(many.recordings), many.identity.requests, len(many.identity.samplings)) == (5000, own, 8)
    assert [answer.conversation for answer in many.first(3).answers] == [0, 1, 2]
    assert len(made) < 20


def test_every_field_of_a_request_is_kept(tmp_path):
    plain = made_recording(3, [1, 2, 3, 4])
    stated = {"turn": 2, "category": "é", "images": 1, "unused_fields": ("n",), "unrendered": ("tools",)}
    stated |= {"escapes_options": True, "known_tokens": 4, "grammar_tokens": 0}
    full = replace(
        plain,
        answer=replace(plain.answer, **stated, fit=Likelihood(5, 4, 0.1, -0.2, 0.3, is_greedy=True)),
        probabilities=from_array(np.array([0.5, 0.25], np.float32)),
        positions=from_array(np.arange(9, dtype=np.int32).reshape(3, 3)),
    )
    write_part(tmp_path / "part", [full, plain])
    first, second = read_part(tmp_path / "part")
    assert (first.answer, first.probabilities, first.positions) == (plain.answer, None, None)
    assert (second.answer, second.probabilities.array().tolist()) == (full.answer, [0.5, 0.25])
    assert second.positions.read(1, 3).tolist() == [[3, 4, 5], [6, 7, 8]]
    with pytest.raises(EaglekitError, match="only a part"):
        read_trace(tmp_path / "part")


def test_it_is_private_and_sealed(small):
    assert (stat.S_IMODE(small.stat().st_mode), sealed_kind(small)) == (0o600, "trace")


def test_damage_to_any_tensor_shows(small, tmp_path):
    content, start = small.read_bytes(), 8 + header_bytes(small)
    spans = [entry["data_offsets"] for name, entry in json.loads(content[8:start]).items() if name != "__metadata__"]
    places = [start + place for low, high in spans if high > low for place in (low, (low + high) // 2, high - 1)]
    assert len(places) == 24
    for place in places:
        (tmp_path / "t").write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(EaglekitError, match="is damaged"):
            everything(tmp_path / "t")


def test_a_layer_is_read_and_checked_without_the_others(small, tmp_path):
    layer = open_container(small).tensors["features.1"].array().tobytes()
    (tmp_path / "t").write_bytes(small.read_bytes().replace(layer, bytes(len(layer))))
    read_trace(tmp_path / "t").verify([0])
    with pytest.raises(EaglekitError, match=r"features\.1 does not match"):
        read_trace(tmp_path / "t").verify([1])


def test_rows_of_a_long_tensor_are_checked_by_section(monkeypatch):
    monkeypatch.setattr(checksums, "_SECTION_BYTES", 40)
    values = np.arange(95, dtype=np.int32)
    tensor = from_array(values)
    check = checksums.against(checksums.checksums_of(tensor), tensor, trace="t", name="values")
    values[34] = 0
    tensor = checksums.checked(tensor, check, checksums.section_rows(tensor))
    assert (tensor.read(3, 30).tolist(), tensor.read(40, 95)[-1]) == (list(range(3, 30)), 94)
    for read in (lambda: tensor.read(39, 41), lambda: tensor.read(39, 41), tensor.array, tensor.verify):
        with pytest.raises(EaglekitError, match="values does not match"):
            read()


def forged(source, path, change):
    """With checksums that fit the change."""
    file = open_container(source)
    tensors = dict(file.tensors)
    change(tensors)
    features = {name: tensors.pop(name) for name in list(tensors) if name.startswith("features.")}
    write_container(path, file.description, tensors, features)
    return path


def with_number(field, line, value):
    def change(tensors):
        index = tensors["index"].array()
        index.view(LINE)[field][line] = value
        tensors["index"] = from_array(index)

    return change


def with_lists(**lists):
    return lambda tensors: tensors.update(lists=packed(unpacked(tensors["lists"], "") | lists))


FORGERIES = {
    "a request that is its own parent": with_number("parent", 1, 1),
    "a parent that is too short": with_number("parent", 1, 2),
    "a parent that is not there": with_number("parent", 1, 3),
    "a request twice": with_number("conversation", 1, 0),
    "a prompt without an answer": with_lists(prompts=["a"] * 4),
    "a label that is not there": with_number("label", 0, 1),
    "an enormous prompt": with_number("prompt_tokens", 0, 2**31 - 1),
    "an answer beyond its end": with_number("known_tokens", 0, -5),
    "sampling without probabilities": with_lists(samplings=[[{"temperature": 1}, [2]]]),
    "a temperature below 0": with_lists(samplings=[[{"temperature": -1}, [2]]]),
    "a token outside the vocabulary": lambda tensors: tensors.update(tokens=from_array(tensors["tokens"].array() - 1)),
    "a lost layer": lambda tensors: tensors.pop("features.1"),
    "a lost embedding": lambda tensors: tensors.pop("target.embed_tokens.weight"),
    "lists that are not compressed": lambda tensors: tensors.update(lists=tensors["index"]),
}


@pytest.mark.parametrize("name", FORGERIES)
def test_an_impossible_trace_is_refused_whatever_its_checksums(small, tmp_path, name):
    assert everything(forged(small, tmp_path / "same", lambda _: None)) == everything(small)
    with pytest.raises(EaglekitError, match="is damaged"):
        everything(forged(small, tmp_path / "t", FORGERIES[name]))


@given(st.sampled_from(LINE.names), st.integers(0, 2), st.sampled_from([-(2**31), -1, 0, 1, 2, 21, 2**31 - 1]))
def test_any_index_is_read_or_refused(small, tmp_path_factory, field, line, value):
    path = forged(small, tmp_path_factory.mktemp("forged") / "t", with_number(field, line, value))
    try:
        arrays = everything(path)[2]
    except EaglekitError:
        return
    assert arrays == everything(small)[2]


def test_a_cached_trace_holds_no_weights_and_replays_beside_its_target(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    target = shutil.copytree(pair.target, tmp_path / "target")
    first = zoo.validate(replace(pair, target=target), options={"runtime": runtime(cache=True)})
    path = first.trace.path
    assert not [name for name in open_container(path).tensors if "weight" in name]
    assert counters(eaglekit.validate(None, pair.draft, trace=path)) == counters(first)
    targets.make_target("llama", target, seed=1)
    with pytest.raises(EaglekitError, match="does not match the target"):
        eaglekit.validate(None, pair.draft, trace=path)
    shutil.rmtree(target)
    with pytest.raises(EaglekitError, match="is from the cache"):
        eaglekit.validate(None, pair.draft, trace=path)
    assert counters(eaglekit.validate(pair.target, pair.draft, trace=path)) == counters(first)

    out, asked = shutil.copy(path, tmp_path / "out"), Decoding(max_new_tokens=NEW_TOKENS)
    eaglekit.record(pair.target, out, drafts=[pair.draft], prompts=Prompts(file=zoo.prompts), decoding=asked)
    assert counters(eaglekit.validate(None, pair.draft, trace=out)) == counters(first)
