"""Rows join and leave a running batch, and no answer depends on its neighbours."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eaglekit import Prompts
from eaglekit.nn import buckets
from eaglekit.nn.device import Placement
from eaglekit.target.encode.encoder import Request
from eaglekit.target.generate.batching import BatchLimits
from eaglekit.target.generate.rows import CachedRows, OwnCacheRows, PagedRows
from tests.support import targets
from tests.support.simulated_gpu import simulated_gpus
from tests.support.zoo import CPU, assert_is_what_transformers_computes, recorded, runtime

GPU = Placement(torch.device("cuda", 0), torch.bfloat16)


@given(st.integers(1, 1 << 20))
def test_a_bucket_is_near_its_size_and_is_its_own_bucket(size):
    below, above = buckets.round_down(size, GPU), buckets.round_up(size, GPU)
    assert 0.8 * size <= below <= size <= above <= 1.25 * size
    assert (buckets.round_up(below, GPU), buckets.round_down(above, GPU)) == (below, above)
    assert buckets.key_length(size, GPU) % 32 == 0
    assert buckets.round_up(size, CPU) == buckets.key_length(size, CPU) == size


@given(
    st.lists(st.integers(1, 900), max_size=60), st.integers(1, 4000), st.integers(1, 16), st.sampled_from([CPU, GPU])
)
def test_every_request_is_in_one_wave_and_every_batch_is_within_its_limits(lengths, cells, rows, placement):
    limits = BatchLimits(kv_slots=cells, rows=rows, queued_batches=2, room=20, placement=placement)
    waves = list(limits.waves(Request(None, turn, (0,) * length) for turn, length in enumerate(lengths)))
    assert sorted(request.turn for wave in waves for request in wave) == list(range(len(lengths)))
    for wave in waves:
        batch = wave[: limits.num_to_admit(wave)]
        assert 1 <= len(batch) <= rows
        assert len(batch) == 1 or sum(len(request.tokens) + 20 for request in batch) <= cells


def joins(monkeypatch, kind):
    """For each time that requests join: how many rows were there, and how many joined."""
    seen, admit = [], kind.admit

    def noting(self, requests):
        seen.append((len(getattr(self, "_shifts", ())), len(requests)))
        return admit(self, requests)

    monkeypatch.setattr(kind, "admit", noting)
    return seen


@pytest.mark.parametrize(("device", "kind"), [("cpu", PagedRows), ("cpu", CachedRows), ("cuda", CachedRows)])
def test_waiting_requests_take_the_place_of_answers_that_end(zoo, tmp_path, monkeypatch, device, kind):
    model, target = zoo.target("llama")
    monkeypatch.setattr("eaglekit.target.model.gains_from_pages", lambda *_, **__: kind is PagedRows)
    seen = joins(monkeypatch, kind)
    options = runtime(device=device, dtype="float32", batch_size=4)
    with simulated_gpus() if device == "cuda" else nullcontext():
        trace = recorded(target, tmp_path / "t", Prompts(file=zoo.many, limit=40), runtime=options)
    assert any(running for running, _ in seen)
    assert max(map(sum, seen)) == 4
    assert len(trace.recordings) == 40
    assert_is_what_transformers_computes(trace, model)


@pytest.mark.parametrize("family", ["hybrid", targets.as_parameter("nemotron-h")])
def test_hybrids_take_prompts_of_different_lengths_in_one_batch(zoo, tmp_path, monkeypatch, family):
    model, target = zoo.target(family)
    seen = joins(monkeypatch, OwnCacheRows)
    assert_is_what_transformers_computes(recorded(target, tmp_path / "t", Prompts(file=zoo.prompts)), model)
    assert seen == [(0, 6)]


def test_a_hybrid_whose_state_padding_would_reach_batches_only_equal_lengths(zoo, tmp_path, monkeypatch):
    model, target = zoo.target("hybrid")
    monkeypatch.setattr(f"{type(model).__module__}.apply_mask_to_padding_states", lambda states, _: states)
    seen = joins(monkeypatch, OwnCacheRows)
    trace = recorded(target, tmp_path / "t", Prompts(file=zoo.many, limit=18))
    assert len(seen) == len({recording.answer.prompt_tokens for recording in trace.recordings}) < 18
    assert_is_what_transformers_computes(trace, model)
