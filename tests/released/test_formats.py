"""Each version of the trace format opens whole. The files in formats/ were recorded from one target and its prompts."""

import shutil

import numpy as np
import pytest

import eaglekit
from eaglekit import Decoding, Prompts
from eaglekit.trace.format import read_part, read_trace, write_trace
from tests.support.paths import RELEASES
from tests.support.zoo import counters, runtime

FORMATS, TARGET, DRAFT = RELEASES[1].with_name("formats"), RELEASES[1] / "target", RELEASES[1] / "eagle3"
PROMPTS = Prompts(file=FORMATS / "prompts.jsonl")


def assert_same(ours, theirs, tolerance):
    assert [each.answer for each in ours] == [each.answer for each in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert one.tokens.array().tolist() == other.tokens.array().tolist()
        assert bool(one.probabilities) == bool(other.probabilities)
        if one.probabilities:
            np.testing.assert_allclose(one.probabilities.array(), other.probabilities.array(), atol=1e-6)
        expected = other.hidden_states.array()
        np.testing.assert_allclose(one.hidden_states.array(), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(("name", "tolerance"), [("version1", 0), ("version2", 1e-5), ("version2-int8", 0.005)])
def test_every_version_holds_the_same(name, tolerance):
    trace, first = read_trace(FORMATS / f"{name}.trace"), read_trace(FORMATS / "version1.trace")
    assert trace.identity == first.identity
    assert trace.identity.requests == {
        0: {"logit_bias": ((9, 1.0),), "stop": ("zz",)},
        1: {"temperature": 0.7, "max_new_tokens": 9},
    }
    assert_same(trace.recordings, first.recordings, tolerance)
    report = eaglekit.validate(TARGET, DRAFT, trace=FORMATS / f"{name}.trace", prompts=PROMPTS)
    assert counters(report) == [(9, (2, 0, 0)), (6, (1, 1, 0)), (5, (5, 3, 0))]


def test_a_part_of_version_1_opens():
    assert_same(read_part(FORMATS / "version1.part"), read_trace(FORMATS / "version1.trace").recordings[2:], 0)


def test_record_keeps_a_trace_of_version_1(tmp_path):
    path = shutil.copy(FORMATS / "version1.trace", tmp_path)
    options = {"prompts": PROMPTS, "decoding": Decoding(max_new_tokens=12), "runtime": runtime()}
    assert eaglekit.record(TARGET, path, drafts=[DRAFT], **options).trace.reused


@pytest.mark.parametrize("path", [each for release in RELEASES for each in sorted(release.glob("*.trace"))])
def test_a_released_trace_loses_nothing_in_the_present_format(path, tmp_path):
    write_trace(tmp_path / "again", released := read_trace(path))
    again = read_trace(tmp_path / "again")
    assert (again.identity, again.details, again.skipped) == (released.identity, released.details, released.skipped)
    assert_same(again.recordings, released.recordings, 1e-5)
