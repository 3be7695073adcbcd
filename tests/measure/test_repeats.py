"""Equal greedy requests weigh in a figure as they do in a server's, but are one sample."""

import pytest

import eaglekit
from eaglekit import Gates, Prompts
from tests.support.zoo import TEXTS, write_prompts


def repeated(folder, texts, times=1):
    records = [{"prompt": text} for text in texts] * times
    return Prompts(file=write_prompts(folder / f"{len(texts)}x{times}.jsonl", records))


def test_repeats_do_not_shrink_the_interval(zoo, pair, tmp_path):
    once, often = (zoo.validate(pair, prompts=repeated(tmp_path, TEXTS, times)).acceptance for times in (1, 10))
    assert often.drafts == 10 * once.drafts
    assert often.acceptance_length == pytest.approx(once.acceptance_length)
    assert often.interval == pytest.approx(once.interval)


def test_sampled_answers_to_one_prompt_are_samples_of_their_own(zoo, pair, tmp_path):
    def width(times):
        low, high = zoo.validate(pair, prompts=repeated(tmp_path, TEXTS, times), temperature=1.0).acceptance.interval
        return high - low

    assert width(10) < 0.6 * width(1)


def test_repeats_do_not_settle_a_baseline(zoo, pair, run, tmp_path):
    prompts = repeated(tmp_path, TEXTS[:3], 20)
    (tmp_path / "base.json").write_text(eaglekit.render(zoo.validate(pair, prompts=prompts), "json"))
    other = type(pair)(**vars(pair) | {"draft": run / "1"})
    report = zoo.validate(
        other, prompts=prompts, options={"gates": Gates(baseline=tmp_path / "base.json", tolerance=0.9)}
    )
    assert (report.exit_code, report.baseline.outcome) == (2, "undecided")
