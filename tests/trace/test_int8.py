"""int8 features: close to the exact ones, small from the first part on, and never in the place of exact ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Gates, Prompts
from eaglekit.io.tensors import cast, from_array
from eaglekit.trace import int8
from eaglekit.trace.format import read_part, read_trace, write_part, write_trace
from tests.support.traces import made_recording, made_trace
from tests.support.zoo import NEW_TOKENS, counters, runtime

SHAPES = st.tuples(st.integers(1, 2), st.integers(0, 3), st.sampled_from([1, 31, 32, 33, 80]))


@given(arrays(np.float32, SHAPES, elements=st.floats(-(2.0**100), 2.0**100, width=32)))
def test_each_value_is_within_half_a_step_of_its_own_group(values):
    size = values.shape[-1]
    tensor = int8.quantized(from_array(values))
    assert int8.stored_form(tensor).shape == (*values.shape[:2], int8.slot_bytes(size))
    for start in range(0, size, int8.GROUP):
        ours, theirs = (each[..., start : start + int8.GROUP] for each in (tensor.array(), values))
        assert (np.abs(ours - theirs) <= 0.51 * np.abs(theirs).max(-1, keepdims=True) / 127 + 1e-37).all()


def test_a_massive_activation_costs_other_groups_nothing():
    values = np.random.default_rng(0).normal(size=(1, 4, 96)).astype(np.float32)
    usual = int8.quantized(from_array(values)).array()
    values[..., 40] = 3e7  # beyond what a scale in float16 could hold
    massive = int8.quantized(from_array(values)).array()
    assert np.array_equal(np.delete(massive, np.s_[32:64], -1), np.delete(usual, np.s_[32:64], -1))
    np.testing.assert_allclose(massive[..., 40], 3e7, rtol=0.005)


@pytest.mark.parametrize("dtype", ["F32", "BF16", "F16"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_are_refused(dtype, value):
    with pytest.raises(EaglekitError) as raised:
        int8.quantized(from_array(cast(np.array([[[1, value, 2]]], np.float32), dtype)))
    assert raised.value.finding.code is Code.NOT_FINITE


def test_a_part_is_as_small_as_the_trace_and_is_rounded_once(tmp_path):
    states = np.random.default_rng(0).normal(size=(2, 298, 100)).astype(np.float32)
    write_part(tmp_path / "part", [made_recording(0, [5] * 300, states)], "int8")
    assert (tmp_path / "part").stat().st_size < 0.3 * states.nbytes
    write_trace(tmp_path / "trace", made_trace(read_part(tmp_path / "part")))
    (stored,) = read_trace(tmp_path / "trace").recordings
    assert np.array_equal(stored.hidden_states.array(), int8.quantized(from_array(states)).array())


def test_record_never_takes_one_kind_for_the_other(zoo, pair, tmp_path):
    def record(features, **options):
        asked = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=NEW_TOKENS)}
        trace = eaglekit.record(
            pair.target, tmp_path / "t", runtime=runtime(features=features), **asked, **options
        ).trace
        assert read_trace(tmp_path / "t").features == trace.features == features
        return trace

    small = record("int8")
    assert record("int8").reused
    exact = record("exact")
    assert not exact.reused
    assert small.bytes < 0.5 * exact.bytes
    with pytest.raises(EaglekitError, match="its features are exact"):
        record("int8")
    with pytest.raises(EaglekitError, match="does not match the setting features"):
        eaglekit.validate(None, pair.draft, trace=tmp_path / "t", runtime=runtime(features="int8"))
    assert not record("int8", overwrite=True).reused
    assert "int8 features" in eaglekit.render(eaglekit.validate(None, pair.draft, trace=tmp_path / "t"), "text")


def test_the_cache_keeps_the_kinds_apart_and_a_baseline_serves_both(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    small, exact, again = (
        zoo.validate(pair, options={"runtime": runtime(cache=True, features=features)})
        for features in ("int8", "exact", "int8")
    )
    assert [(each.settings["features"], each.trace.features, each.trace.reused) for each in (small, exact, again)] == [
        ("int8", "int8", False),
        ("exact", "exact", False),
        ("int8", "int8", True),
    ]
    assert "int8" not in eaglekit.render(exact, "text").replace(str(tmp_path), "")
    assert counters(small) == counters(again)
    assert small.acceptance.acceptance_length == pytest.approx(exact.acceptance.acceptance_length, rel=0.03)
    (tmp_path / "baseline.json").write_text(eaglekit.render(exact, "json"))
    gates = Gates(baseline=tmp_path / "baseline.json", tolerance=0.5)
    assert zoo.validate(pair, options={"runtime": runtime(cache=True, features="int8"), "gates": gates}).passed
