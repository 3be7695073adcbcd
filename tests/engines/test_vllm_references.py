"""Our counters and verdicts against what real vLLM gave, kept in references/vllm.json."""

import pytest

import eaglekit
from eaglekit import Decoding, Prompts
from tests.references import cases
from tests.references.vllm import LIMIT, NEW_TOKENS, UNINITIALISED, stored_runs
from tests.support.zoo import runtime

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2")]

RUNS = stored_runs()
# vLLM runs these, but not as they were trained.
MISREAD = {"eagle3+nested-taps", "eagle3+no-map", "eagle3+no-head", "eagle1-qwen2+renamed", *UNINITIALISED}
MISREAD |= {"dflash+forced-causal"}
VERDICTS = {"refused": "will not start", "crashed": "will crash on a request"}


def length_of(run):
    return 1 + run["accepted_tokens"] / run["drafts"]


def assert_matches(acceptance, run):
    """They have been identical wherever this ran, but another processor may break a near-tie the other way."""
    assert acceptance.acceptance_length == pytest.approx(length_of(run), rel=0.005)
    assert acceptance.draft_tokens == pytest.approx(run["draft_tokens"], rel=0.005)
    assert acceptance.accepted_per_position == pytest.approx(run["accepted_tokens_per_pos"], abs=0.005 * run["drafts"])


@pytest.fixture(scope="module")
def trace(smollm2, tmp_path_factory):
    path = tmp_path_factory.mktemp("references") / "trace"
    options = {"prompts": Prompts(limit=LIMIT), "decoding": Decoding(max_new_tokens=NEW_TOKENS, max_k=7)}
    eaglekit.record(smollm2, path, taps=(-1, 1, 2, 9, 14, 15, 23, 26, 27), runtime=runtime(), **options)
    return path


@pytest.mark.parametrize(
    ("name", "k"),
    [
        *[(name, k) for name in ("eagle3", "eagle1") for k in (1, 5)],
        ("dflash", 4),
        pytest.param("dflash", 2, marks=pytest.mark.slow),
        pytest.param("dflash", 7, marks=pytest.mark.slow),
    ],
)
def test_replay(trace, name, k):
    decoding = Decoding(k=k, max_k=k)
    report = eaglekit.validate(None, cases.DRAFTERS[name], trace=trace, decoding=decoding, runtime=runtime())
    assert_matches(report.acceptance, RUNS[name, k])


@pytest.mark.slow
def test_live_blocks(smollm2):
    k = 4
    options = {"prompts": Prompts(limit=LIMIT), "decoding": Decoding(k=k, max_k=k, max_new_tokens=NEW_TOKENS)}
    live = eaglekit.validate(smollm2, cases.DRAFTERS["dflash"], live=True, runtime=runtime(), **options)
    assert_matches(live.acceptance, RUNS["dflash", k])


@pytest.mark.slow
def test_live_and_converted(smollm2, trace, tmp_path):
    """The case with a folded table is, in vLLM, the Qwen2 drafter as trained."""
    source, run = cases.DRAFTERS["eagle1-qwen2"], RUNS["eagle1-qwen2+folded", 3]
    assert eaglekit.convert(source, tmp_path / "out", smollm2).passed
    options = {"prompts": Prompts(limit=LIMIT), "decoding": Decoding(max_new_tokens=NEW_TOKENS)}
    live = eaglekit.validate(smollm2, tmp_path / "out", live=True, runtime=runtime(), **options)
    assert live.passed
    assert_matches(live.acceptance, run)
    assert_matches(eaglekit.validate(None, source, trace=trace, runtime=runtime()).acceptance, run)


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", cases.NAMES)
def test_cases(smollm2, trace, tmp_path, name):
    cases.make(name, tmp_path / "case")
    run = RUNS[name, 3]
    verdict = VERDICTS.get(run["outcome"], "will run with silent loss" if name in MISREAD else "fine")
    checked = eaglekit.check(tmp_path / "case", smollm2, engines=["vllm@0.32+cpu"])
    assert (checked.engines[0].verdict, checked.passed) == (verdict, verdict == "fine" and "noise" not in name)

    options = {"engine": "vllm@0.32+cpu", "decoding": Decoding(k=3, max_k=3), "runtime": runtime()}
    report = eaglekit.validate(None, tmp_path / "case", trace=trace, **options)
    if run["outcome"] != "ran":
        assert (report.passed, report.acceptance) == (False, None)
    elif name in UNINITIALISED:
        assert length_of(run) < length_of(RUNS["eagle3", 3]) - 0.1
        assert not report.passed
        assert report.acceptance.acceptance_length < 1.05
    else:
        assert_matches(report.acceptance, run)
