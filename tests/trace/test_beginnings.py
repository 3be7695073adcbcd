"""A beginning that requests share is stored once, and only if its hidden states are the same."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eaglekit import Prompts
from eaglekit.io.tensors import floats
from eaglekit.trace.format import read_part, read_trace, write_part, write_trace
from eaglekit.trace.size import trace_bytes
from tests.support.traces import causal_states, made_recording, made_trace, stored_slots
from tests.support.zoo import assert_is_what_transformers_computes, recorded, runtime, write_prompts

SYSTEM = list(range(40))
PIECES = st.sampled_from([[1], [2] * 3, [3] * 8, [3] * 9, [4, 5] * 10])
REQUESTS = st.lists(st.lists(PIECES, max_size=5).map(lambda pieces: [*np.concatenate([[7], *pieces]), 7]), min_size=1)


def written(path, trace):
    write_trace(path, trace)
    return read_trace(path)


@given(REQUESTS)
def test_any_requests_read_back_as_they_were_in_the_size_that_was_said(tmp_path_factory, requests):
    trace = made_trace([made_recording(index, tokens) for index, tokens in enumerate(requests)])
    stored = written(tmp_path_factory.mktemp("shared") / "trace", trace)
    for ours, theirs in zip(stored.recordings, trace.recordings, strict=True):
        assert ours.answer == theirs.answer
        assert np.array_equal(ours.tokens.array(), theirs.tokens.array())
        assert np.array_equal(ours.hidden_states.array(), theirs.hidden_states.array())
    lengths = [(tokens, len(tokens)) for tokens in requests]
    said = trace_bytes(trace.target, lengths, layer_count=2, dtype="float32", features="exact", with_tables=True)
    assert 0 <= said - stored.bytes < 4096 + 64 * len(requests)


def test_a_system_prompt_and_earlier_turns_are_stored_once(tmp_path):
    first, other = [*SYSTEM, *[50] * 12], [*SYSTEM, *[51] * 12]
    requests = [first, other, [*first, *[52] * 20], first]
    recordings = [made_recording(index, tokens) for index, tokens in enumerate(requests)]
    assert stored_slots(written(tmp_path / "trace", made_trace(recordings))) == 40 + 10 + 10 + 20
    write_part(tmp_path / "part", recordings)
    assert (tmp_path / "part").stat().st_size < 0.5 * sum(each.hidden_states.nbytes for each in recordings)
    assert np.array_equal(read_part(tmp_path / "part")[2].hidden_states.array(), recordings[2].hidden_states.array())


LONGROPE = {"rope_scaling": {"rope_type": "longrope"}}


@pytest.mark.parametrize(
    ("error", "where", "dtype", "options", "is_shared"),
    [
        (1e-6, np.s_[:], "F32", {}, True),
        (1e-3, np.s_[:], "F32", {}, False),
        (0.1, np.s_[1, 20], "F32", {}, False),  # one slot of one layer
        (1e-2, np.s_[:], "F32", {"kv_cache_dtype": "fp8"}, True),
        (1e-2, np.s_[:], "BF16", {"dtype": "bfloat16"}, True),
        (0.2, np.s_[:], "BF16", {"dtype": "bfloat16"}, False),
        (1e-2, np.s_[:], "BF16", {"dtype": "bfloat16", "config": LONGROPE}, False),
    ],
)
def test_equal_tokens_are_shared_only_within_rounding(tmp_path, error, where, dtype, options, is_shared):
    first, second = [*SYSTEM, 50, 50, 50], [*SYSTEM, 51, 51, 51]
    states = [causal_states(first), causal_states(second)]
    states[1][where] *= 1 + error
    for each in states:
        each[:, 0, 3] = 1e4  # a massive activation
    recordings = [made_recording(0, first, states[0], dtype=dtype), made_recording(1, second, states[1], dtype=dtype)]
    stored = written(tmp_path / "trace", made_trace(recordings, **options))
    assert stored_slots(stored) == (42 if is_shared else 82)
    read, expected = stored.recordings[1].hidden_states, recordings[0 if is_shared else 1].hidden_states
    assert np.array_equal(floats(read.array())[:, :40], floats(expected.array())[:, :40])


def test_small_differences_do_not_add_up_along_the_requests(tmp_path):
    requests = [[*SYSTEM, last, 0, 0] for last in range(30)]
    states = [causal_states(tokens) * np.float32(1 + 1e-4 * index) for index, tokens in enumerate(requests)]
    stored = written(tmp_path / "trace", made_trace(list(map(made_recording, range(30), requests, states))))
    for recording, expected in zip(stored.recordings, states, strict=True):
        np.testing.assert_allclose(recording.hidden_states.array(), expected, rtol=3e-4)


def test_a_request_with_images_shares_nothing(tmp_path):
    recordings = [made_recording(index, SYSTEM, images=index % 2) for index in range(4)]
    assert stored_slots(written(tmp_path / "trace", made_trace(recordings))) == 3 * 38


def test_a_real_recording_shares_across_batches_and_turns(zoo, tmp_path):
    (model, target), system = zoo.target("llama"), "be brief, and be kind. " * 4
    dialogues = write_prompts(tmp_path / "p.jsonl", ({"turns": [f"{i} is it?", "why"]} for i in range(4)))
    prompts = Prompts(file=dialogues, system=system, all_turns=True)
    trace = recorded(target, tmp_path / "trace", prompts, runtime=runtime(batch_size=1))
    assert_is_what_transformers_computes(trace, model)
    last_turns = sum(each.slot_count for each in trace.recordings if each.answer.turn)
    assert stored_slots(trace) < last_turns - 2 * len(system)
