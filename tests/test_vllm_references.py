"""Our counters against those that real vLLM gave, kept in references/."""

import json
import runpy
from pathlib import Path

import pytest

import eaglekit
from eaglekit import Decoding, Prompts
from tests.support.zoo import runtime

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2")]

_REFERENCES = Path(__file__).with_name("references")
RUNS = json.loads((_REFERENCES / "vllm-counters.json").read_text())["runs"]
CASES = json.loads((_REFERENCES / "vllm-cases.json").read_text())["runs"]
_SILENT = {"eagle3+nested-taps", "eagle3+no-map", "eagle3+no-head", "eagle1-qwen2+renamed"}


def assert_matches(acceptance, counters):
    """They have been identical wherever this ran, but another processor may break a near-tie the other way."""
    assert acceptance.acceptance_length == pytest.approx(
        1 + counters["accepted_tokens"] / counters["drafts"], rel=0.005
    )
    assert acceptance.draft_tokens == pytest.approx(counters["draft_tokens"], rel=0.005)
    assert acceptance.accepted_per_position == pytest.approx(
        counters["accepted_tokens_per_pos"], abs=0.005 * counters["drafts"]
    )


@pytest.fixture(scope="module")
def traces(smollm2, shared, tmp_path_factory):
    folder, file = tmp_path_factory.mktemp("traces"), shared / "prompts" / "mt_bench.jsonl"
    for limit, tokens, taps in ((32, 128, None), (16, 64, (-1, 1, 2, 14, 15, 26, 27))):
        options = {"prompts": Prompts(file=file, limit=limit), "decoding": Decoding(max_new_tokens=tokens)}
        eaglekit.record(smollm2, folder / str(limit), taps=taps, runtime=runtime(), **options)
    return folder


@pytest.mark.parametrize("k", [1, 3, 5])
@pytest.mark.parametrize("name", ["smollm2-eagle3", "smollm2-eagle1"])
def test_replay(shared, traces, name, k):
    run = RUNS[f"{name}-k{k}"]
    report = eaglekit.validate(
        None, shared / "drafters" / name, trace=traces / "32", decoding=Decoding(k=k), runtime=runtime()
    )
    assert_matches(report.acceptance, run["counters"])
    assert [request.prompt_tokens for request in report.acceptance.requests] == run["prompt_tokens"]


def test_live_and_converted(smollm2, shared, traces, tmp_path):
    """The case with a folded table is, in vLLM, the Qwen2 drafter as trained."""
    source, counters = shared / "drafters" / "smollm2-eagle1-qwen2", CASES["eagle1-qwen2+folded"]["counters"]
    assert eaglekit.convert(source, tmp_path / "out", smollm2).passed
    prompts = Prompts(file=shared / "prompts" / "mt_bench.jsonl", limit=16)
    live = eaglekit.validate(
        smollm2, tmp_path / "out", live=True, prompts=prompts, decoding=Decoding(max_new_tokens=64), runtime=runtime()
    )
    assert live.passed
    assert_matches(live.acceptance, counters)
    assert_matches(eaglekit.validate(None, source, trace=traces / "16", runtime=runtime()).acceptance, counters)


@pytest.mark.parametrize("name", CASES)
def test_cases(smollm2, shared, traces, tmp_path, name):
    runpy.run_path(str(shared / "vllm" / "cases.py"))["make"](name, tmp_path / "case")
    outcome = CASES[name]["outcome"]
    checked = eaglekit.check(tmp_path / "case", smollm2, engines=["vllm@0.32+cpu"])
    verdicts = {"refused": "will not start", "crashed": "will crash on a request"}
    lossy = outcome == "uninitialised" or name in _SILENT
    assert checked.engines[0].verdict == verdicts.get(outcome, "will run with silent loss" if lossy else "fine")
    assert checked.passed == (outcome == "ran" and not lossy)
    report = eaglekit.validate(None, tmp_path / "case", trace=traces / "16", engine="vllm@0.32", runtime=runtime())
    if outcome == "ran":
        assert_matches(report.acceptance, CASES[name]["counters"])
    else:
        assert not report.passed
        assert report.acceptance is None or report.acceptance.acceptance_length < 1.05
