"""Measuring on answers that a log already holds."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Gates, Prompts
from eaglekit.nn.prefixes import SharedRow
from eaglekit.target.load.deferred import InFile
from eaglekit.target.load.residency import Weights
from eaglekit.trace.format import read_trace
from tests.support import targets
from tests.support.zoo import (
    NEW_TOKENS,
    STREAMED,
    assert_is_what_transformers_computes,
    assert_mixed,
    codes,
    counters,
    recorded,
    runtime,
    write_log,
    write_prompts,
)


@pytest.fixture(scope="module")
def log(zoo):
    """The target's own greedy answers."""
    return Prompts(file=write_log(zoo.root / "log.jsonl", zoo.trace(many=True)), answers="logged")


def measured(pair, prompts, **options):
    return eaglekit.validate(pair.target, pair.draft, prompts=prompts, **{"runtime": runtime()} | options)


def test_only_drafts_far_past_an_answers_end_are_counted_otherwise(zoo, pair, log):
    def both(k):
        generated = eaglekit.validate(None, pair.draft, trace=zoo.trace(many=True), decoding=Decoding(k=k))
        return generated, measured(pair, log, decoding=Decoding(k=k))

    assert counters(both(2)[0]) == counters(both(2)[1])  # no draft of a chain of 2 lies two tokens past the end
    generated, logged = both(5)
    assert_mixed(logged.acceptance)
    lost = [
        a.accepted - b.accepted for a, b in zip(generated.acceptance.requests, logged.acceptance.requests, strict=True)
    ]
    assert (logged.acceptance.drafts, min(lost)) == (generated.acceptance.drafts, 0)
    assert 0 < max(lost) <= 3


def test_an_answer_that_is_cut_goes_on_as_logged(zoo, pair, log):
    decoding = Decoding(max_new_tokens=NEW_TOKENS // 2)
    generated = measured(pair, Prompts(file=zoo.many, limit=20), decoding=decoding)
    logged = measured(pair, replace(log, limit=20), decoding=decoding)
    were_cut = [request.output_tokens == NEW_TOKENS // 2 for request in generated.acceptance.requests]
    assert any(were_cut)
    assert all(a == b for a, b, is_cut in zip(counters(generated), counters(logged), were_cut, strict=True) if is_cut)


@pytest.mark.quick(12)
@pytest.mark.parametrize("family", [*targets.FAMILIES, *targets.LARGE_FAMILIES, "qwen2.5-vl"])
@pytest.mark.parametrize("placing", [runtime(), STREAMED], ids=["held", "streamed"])
def test_the_hidden_states_are_transformers_own(zoo, log, tmp_path, family, placing):
    model, target = zoo.target(family)
    assert_is_what_transformers_computes(
        recorded(target, tmp_path / "t", replace(log, limit=5), runtime=placing), model
    )


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=6))
def test_a_shared_row_holds_each_sequence_and_each_beginning_once(sequences):
    row = SharedRow()
    for sequence in sorted(set(sequences)):
        row.add(sequence)
    for sequence, span in zip(sorted(set(sequences)), row.spans, strict=True):
        assert [(row.positions[place], row.tokens[place]) for place in span.places] == list(enumerate(sequence))
    assert len(row.tokens) == len({each[:end] for each in sequences for end in range(1, len(each) + 1)})


@pytest.mark.parametrize("family", ["llama", "gpt-oss", "llama4"])
def test_long_requests_that_begin_alike(zoo, tmp_path, family):
    model, target = zoo.target(family)
    prompt = [7 + n % 40 for n in range(400)]
    records = [
        {"prompt_token_ids": prompt[:end], "token_ids": [9 + n % 31 for n in range(200)]} for end in (400, 150, 400)
    ]
    prompts = Prompts(file=write_prompts(tmp_path / "log.jsonl", records), answers="logged")
    trace = recorded(target, tmp_path / "t", prompts, decoding=Decoding())
    assert trace.recordings[0].answer.output_tokens == 200
    assert_is_what_transformers_computes(trace, model, tolerance=2e-3)


def test_streaming_loads_each_layer_once_and_one_at_a_time(pair, log, monkeypatch):
    held, loads, load = measured(pair, log), [], Weights.load

    def watched(self, **options):
        if not self.is_loaded and hasattr(self.module, "self_attn"):
            assert not any(each.is_loaded for each in loads)
            loads.append(self)
        load(self, **options)

    monkeypatch.setattr(Weights, "load", watched)
    streamed = measured(pair, log, runtime=STREAMED)
    assert counters(streamed) == counters(held)
    assert len(loads) == targets.LAYERS


def test_streaming_never_reads_a_whole_embedding_or_head(pair, log, tmp_path, monkeypatch):
    read_whole, compute = [], InFile.compute
    monkeypatch.setattr(InFile, "compute", lambda self, device: read_whole.append(self.name) or compute(self, device))
    recorded(pair.target, tmp_path / "trace", log, decoding=Decoding(), runtime=STREAMED)
    assert read_whole
    assert [name for name in read_whole if ".layers." not in name] == []


def test_its_own_answers_fit_the_target(cli, zoo, pair, log, tmp_path):
    result = cli(
        "validate", "--target", pair.target, "--draft", pair.draft, "--prompts", log.file, "--answers", "logged", "-v"
    )
    assert "Likelihood check: 100% of their tokens" in result.out
    assert "later drafts count as rejected" in result.out
    recorded(pair.target, tmp_path / "t", Prompts(file=zoo.many), decoding=Decoding(max_new_tokens=24, temperature=1))
    sampled = measured(pair, replace(log, file=write_log(tmp_path / "log.jsonl", tmp_path / "t")))
    assert sampled.answers.fit.likeliest_share < 0.7
    assert sampled.answers.fit.surprise == pytest.approx(sampled.answers.fit.expected_surprise, rel=0.1)
    assert Code.FOREIGN_ANSWERS not in codes(sampled)

    lines = (tmp_path / "log.jsonl").read_text().replace("{", '{"temperature": 0, ')
    (tmp_path / "claimed.jsonl").write_text(lines)
    assert Code.FOREIGN_ANSWERS in codes(measured(pair, replace(log, file=tmp_path / "claimed.jsonl")))


def test_another_models_answers_are_noticed_also_from_the_trace(zoo, pair, log, tmp_path):
    recorded(zoo.target("qwen3")[1], tmp_path / "other", Prompts(file=zoo.prompts))
    foreign = replace(log, file=write_log(tmp_path / "log.jsonl", tmp_path / "other"))
    assert Code.FOREIGN_ANSWERS in codes(eaglekit.record(pair.target, tmp_path / "t", prompts=foreign))
    assert Code.FOREIGN_ANSWERS in codes(eaglekit.validate(None, pair.draft, trace=tmp_path / "t"))


def test_traces_baselines_and_diagnosis(zoo, pair, log, tmp_path):
    recorded(pair.target, tmp_path / "t", log, decoding=Decoding())
    direct = measured(pair, log)
    (tmp_path / "base.json").write_text(eaglekit.render(direct, "json"))
    gates = Gates(baseline=tmp_path / "base.json")
    replayed = eaglekit.validate(None, pair.draft, trace=tmp_path / "t", prompts=Prompts(file=log.file), gates=gates)
    assert (counters(replayed), replayed.baseline.outcome) == (counters(direct), "passed")
    with pytest.raises(EaglekitError, match="answers"):
        measured(pair, Prompts(file=log.file), gates=gates)
    wrong = eaglekit.Overrides(rope_theta=3.0)
    diagnosis = eaglekit.diagnose(None, pair.draft, trace=tmp_path / "t", overrides=wrong).diagnosis
    assert diagnosis.overrides["rope_theta"] >= 500  # as trained
    assert diagnosis.acceptance_length_after >= direct.acceptance.acceptance_length


def test_a_changed_answer_is_recorded_anew(pair, tmp_path):
    for answer, is_reused in (([7, 8, 9], False), ([7, 8, 9], True), ([7, 8, 10], False)):
        file = write_prompts(tmp_path / "log.jsonl", [{"prompt_token_ids": [0, 9], "token_ids": answer}])
        report = eaglekit.record(
            pair.target, tmp_path / "t", prompts=Prompts(file=file, answers="logged"), overwrite=True
        )
        assert (report.trace.reused, read_trace(tmp_path / "t").recordings[0].output_ids()) == (is_reused, answer)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--live"], "--live generates"),
        (["--server", "http://127.0.0.1:1"], "takes no logged ones"),
        (["--sample-drafts", "--temperature", "1"], "needs each token's probability"),
    ],
)
def test_what_does_not_go_with_it(cli, pair, log, flags, said):
    given = ["--target", pair.target, "--draft", pair.draft, "--answers", "logged"]
    result = cli("validate", *given, "--prompts", log.file, "--limit", 2, *flags)
    assert (result.code, said in result.err) == (2, True), result.text
    assert "needs the log" in cli("validate", *given).err
