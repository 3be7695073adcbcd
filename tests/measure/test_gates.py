"""Counters, floors and baselines."""

import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Code, Gates
from eaglekit.measure.gates.baseline import compare_pairs
from eaglekit.measure.metrics import Rounds, student, summarise
from eaglekit.measure.tally import walk
from eaglekit.trace.records import Answer
from tests.support.drafters import random_drafter, save
from tests.support.zoo import codes


def rounds(*accepted):
    return [Rounds(Answer(index, 0, "", 0, 10, 20), tuple(counts)) for index, counts in enumerate(accepted)]


def test_vllms_definitions():
    acceptance = summarise(rounds([3, 0, 1], [2]), 3, 3)
    assert (acceptance.drafts, acceptance.draft_tokens, acceptance.accepted) == (4, 12, 6)
    assert (acceptance.accepted_per_position, acceptance.acceptance_length) == ((3, 2, 1), 2.5)
    assert (acceptance.position_rates, acceptance.conditional_rates) == ((0.75, 0.5, 0.25), (0.75, 2 / 3, 0.5))
    assert [student(n) for n in (2, 3, 6, 11, 81, 10**6)] == pytest.approx(
        [12.706, 4.303, 2.571, 2.228, 1.990, 1.960], abs=0.0005
    )


@given(st.lists(st.lists(st.integers(0, 8), min_size=1), min_size=1), st.integers(1, 8))
def test_counter_laws(runs, k):
    walked = [walk(row, k) for row in runs]
    for row, accepted in zip(runs, walked, strict=True):
        assert len(row) <= len(accepted) + sum(accepted) <= len(row) + k
    acceptance = summarise(rounds(*walked), k, k)
    assert sum(acceptance.position_rates) == pytest.approx(acceptance.acceptance_length - 1)
    assert 1 <= acceptance.interval[0] <= acceptance.acceptance_length <= acceptance.interval[1] <= k + 1
    assert sum(counts.drafts for counts in acceptance.by_context.values()) == acceptance.drafts


def test_the_interval_covers_the_truth_95_times_in_100():
    generator, covered = random.Random(0), 0
    for _ in range(400):
        rates = [generator.uniform(0.2, 0.6) for _ in range(30)]
        low, high = summarise(
            rounds(*([generator.random() < rate for _ in range(20)] for rate in rates)), 1, 1
        ).interval
        covered += low < 1.4 < high
    assert 368 <= covered <= 392


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (("--min-acceptance-length", 1.2, "--min-position-rates", "0.2,0.01", "--min-category-length", "a=1.1"), 0),
        (("--min-acceptance-length", 3.9), 1),
        (("--min-position-rates", "0.2,0.9"), 1),
        (("--min-category-length", "b=3.9"), 1),
        (("--min-category-length", "absent=1"), 2),
        (("--min-position-rates", "0,0,0,0"), 2),
        (("--min-acceptance-length", "nan"), 2),
    ],
)
def test_floors(cli, zoo, pair, flags, code):
    result = cli("validate", "--trace", zoo.trace(), "--draft", pair.draft, "--format", "json", *flags)
    assert (result.code, result.json["passed"]) == (code, not code)
    assert ("EK602" in result.out) == (code == 1)


def test_a_drafter_that_is_hardly_accepted_fails_unasked(zoo, tmp_path):
    report = eaglekit.validate(None, save(tmp_path, *random_drafter()), trace=zoo.trace(many=True))
    assert codes(report) == {Code.NOT_ACCEPTED}


@pytest.fixture
def baseline(cli, zoo, pair, tmp_path):
    assert (
        cli("validate", "--trace", zoo.trace(many=True), "--draft", pair.draft, "--report", tmp_path / "base.json").code
        == 0
    )
    return tmp_path / "base.json"


def test_a_baseline_passes_the_same_drafter_and_fails_a_worse_one(zoo, pair, baseline, tmp_path):
    stored = json.loads(baseline.read_text())
    baseline.write_text(
        json.dumps(stored | {"versions": {"eaglekit": "0.0.1"}}, indent=1).replace("\n", "\r\n"), encoding="utf-16"
    )
    options = {"trace": zoo.trace(many=True), "gates": Gates(baseline=baseline)}
    same = eaglekit.validate(None, pair.draft, **options)
    assert (same.passed, same.baseline.change, same.baseline.interval) == (True, 0, (0, 0))
    noise = 0.12 * torch.randn(56, 32, generator=torch.Generator().manual_seed(0))
    worse = save(
        tmp_path / "worse", pair.config, pair.weights | {"lm_head.weight": pair.weights["lm_head.weight"] + 2 * noise}
    )
    report = eaglekit.validate(None, worse, **options)
    assert (report.exit_code, codes(report)) == (1, {Code.REGRESSION})
    assert eaglekit.validate(None, worse, **options | {"gates": Gates(baseline=baseline, tolerance=0.5)}).passed


def test_a_baseline_with_other_settings_is_refused(cli, zoo, pair, baseline):
    common = (
        "validate",
        "--target",
        pair.target,
        "--draft",
        pair.draft,
        "--baseline",
        baseline,
        "--no-cache",
        "--device",
        "cpu",
    )
    same = {"--prompts": zoo.many, "--max-new-tokens": 24}
    for changes, named in [
        ({"-k": 2}, "k (3 there, 2 here)"),
        ({"--prompts": zoo.prompts}, "the prompts"),
        ({"--temperature": 1}, "temperature"),
    ]:
        result = cli(*common, *(word for pair in (same | changes).items() for word in pair))
        assert (result.code, named in result.err) == (2, True)
    baseline.write_text('{"schema_version": 1, "passed": true, "findings": []}')
    assert "no per-request measurement" in cli(*common).err


def test_too_few_prompts_cannot_decide(zoo, pair, tmp_path):
    few = eaglekit.Prompts(file=zoo.prompts, limit=2)
    (tmp_path / "base.json").write_text(eaglekit.render(zoo.validate(pair, prompts=few), "json"))
    report = zoo.validate(pair, prompts=few, options={"gates": Gates(baseline=tmp_path / "base.json")})
    assert (report.exit_code, "Too few prompts" in report.findings[0].message) == (2, True)
    scattered = compare_pairs(dict.fromkeys(range(6), (20, 20)), dict(enumerate([(14, 26), (28, 12)] * 3)), 0.03)
    assert scattered.outcome == "undecided"
