"""Whose settings a request gets, and that they reach the answer, the trace, the baseline and the launch command."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Gates, Prompts, Tree
from eaglekit.nn.grammar import Grammars
from eaglekit.recording.server.bodies import sglang_body, vllm_body
from eaglekit.sampling import Sampling
from tests.support.paths import RELEASE
from tests.support.targets import TOKENS
from tests.support.zoo import (
    NEW_TOKENS,
    TEXTS,
    assert_live_equals_replay,
    assert_mixed,
    codes,
    counters,
    prompt_tokens,
    recorded,
    runtime,
    write_prompts,
)

REGEX = "[a-m]{5} [0-9n-z]{6,9}"
OWN = [
    {"repetition_penalty": 1.5, "max_tokens": 13},
    {"presence_penalty": 2, "frequency_penalty": 1},
    {"temperature": 1.1, "min_p": 0.1, "frequency_penalty": 0.5},
    {"logit_bias": {"9": 2}, "stop": ["a", "b1"], "min_tokens": 4},
    {"regex": REGEX},
    {},
]


def log(tmp_path, settings=OWN, name="log.jsonl"):
    records = ({"prompt": text, **own} for text, own in zip(TEXTS, settings, strict=False))
    return Prompts(file=write_prompts(tmp_path / name, records))


def answers(target, tmp_path, prompts, **decoding):
    trace = recorded(target, tmp_path / "trace", prompts, decoding=Decoding(**decoding))
    return [each.output_ids() for each in trace.recordings]


def text_of(tokens):
    return "".join(TOKENS[token] for token in tokens if 5 < token < len(TOKENS))


def with_defaults(pair, tmp_path, **defaults):
    folder = shutil.copytree(pair.target, tmp_path / "with-defaults")
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | defaults))
    return replace(pair, target=folder)


def flag_of(command, flag):
    words = shlex.split(command)
    return json.loads(words[words.index(flag) + 1]) if flag in words else None


def test_a_repetition_penalty_gives_transformers_answers(pair, tmp_path):
    found = answers(pair.target, tmp_path, log(tmp_path, [{}] * 3), repetition_penalty=1.6, max_new_tokens=16)
    for text, tokens in zip(TEXTS, found, strict=False):
        prompt = torch.tensor([prompt_tokens(text)])
        generated = pair.model.generate(prompt, max_new_tokens=16, do_sample=False, repetition_penalty=1.6)
        assert generated[0, prompt.shape[1] :].tolist() == tokens


def test_the_targets_defaults_then_the_records_own_then_the_flags(pair, tmp_path):
    tuned = with_defaults(pair, tmp_path, repetition_penalty=1.6, do_sample=True, max_new_tokens=12).target
    prompts, plain = log(tmp_path, [{}, {"repetition_penalty": 1.2}]), log(tmp_path, [{}, {}], "plain.jsonl")
    at = {
        value: answers(pair.target, tmp_path, plain, repetition_penalty=value, max_new_tokens=12)
        for value in (1, 1.2, 1.6)
    }
    assert len({str(each[1]) for each in at.values()}) == 3 and at[1][0] != at[1.6][0]
    assert answers(tuned, tmp_path, prompts) == [at[1.6][0], at[1.2][1]]
    assert answers(tuned, tmp_path, prompts, generation_config="none", max_new_tokens=12) == [at[1][0], at[1.2][1]]
    assert answers(tuned, tmp_path, prompts, repetition_penalty=1) == at[1]


def test_a_record_has_its_own_length_up_to_the_flag(target, tmp_path):
    prompts = log(tmp_path, [{"max_tokens": count, "ignore_eos": True} for count in (3, 140)])
    assert list(map(len, answers(target, tmp_path, prompts))) == [3, 140]
    assert list(map(len, answers(target, tmp_path, prompts, max_new_tokens=9))) == [3, 9]


def test_an_answer_ends_with_the_token_that_completes_a_stop_string(target, tmp_path):
    (whole,) = answers(target, tmp_path, log(tmp_path, [{}]), max_new_tokens=NEW_TOKENS)
    stop = text_of(whole)[5:8]
    (cut,) = answers(target, tmp_path, log(tmp_path, [{"stop": ["never", stop]}]), max_new_tokens=NEW_TOKENS)
    assert cut == whole[: len(cut)]
    assert stop in text_of(cut) and stop not in text_of(cut[:-1])


def test_an_answer_keeps_to_its_grammar(target, tmp_path):
    choices = ["yes, it is", "no"]
    first, second = answers(target, tmp_path, log(tmp_path, [{"regex": REGEX}, {"guided_choice": choices}]))
    assert re.fullmatch(REGEX, text_of(first)) and text_of(second) in choices
    assert first[-1] == second[-1] == 1


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"regex": "ab€", "temperature": 1}, "needs text that this tokenizer has no token for"),
        ({"guided_choice": ["no"], "min_tokens": 5}, "ends before its min_tokens"),
    ],
)
def test_a_grammar_that_no_token_can_follow_stops_the_run(target, tmp_path, own, cause):
    with pytest.raises(EaglekitError, match=f"The grammar of prompt 2 {cause}"):
        answers(target, tmp_path, log(tmp_path, [{}, own]))


def test_a_draft_without_text_breaks_a_grammar_quietly(target, capfd):
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    grammar = Grammars(tokenizer, len(tokenizer) + 1).start(("regex", REGEX), {1}, prompt=0)
    assert grammar.valid_length([TOKENS.index("a"), len(tokenizer)]) == 1
    assert not capfd.readouterr().err


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    "options",
    [{}, {"tree": Tree(3, 2, 6)}, {"options": {"engine": "vllm@0.32"}}, {"options": {"engine": "vllm@0.32+cpu"}}],
    ids=str,
)
def test_live_and_replay_agree_on_mixed_settings(zoo, pair, tmp_path, options):
    prompts = log(
        tmp_path, [own for own in OWN if not own.keys() & {"min_p", "logit_bias"} or not options.get("options")]
    )
    replayed = assert_live_equals_replay(zoo, pair, prompts=prompts, **options)
    assert_mixed(replayed.acceptance)
    assert (
        zoo.validate(pair, prompts=prompts, live=True, **options).acceptance.draft_tokens
        == replayed.acceptance.draft_tokens
    )


def test_each_release_counts_the_same_passes_under_a_grammar_in_its_own_way(zoo, pair, tmp_path):
    prompts = log(tmp_path, [{"regex": REGEX}] * 6)
    every, valid, nonempty = (
        zoo.validate(pair, prompts=prompts, options={"engine": name}).acceptance
        for name in ("vllm@0.36", "vllm@0.32", "vllm@0.32+cpu")
    )
    assert every.tokens_per_pass == valid.tokens_per_pass == nonempty.tokens_per_pass == every.acceptance_length
    assert 3 * every.drafts == every.draft_tokens > valid.draft_tokens == nonempty.draft_tokens
    assert every.drafts == valid.drafts == nonempty.passes > nonempty.drafts


def test_sampled_drafts_leave_the_greedy_requests_of_a_log_alone(zoo, pair, tmp_path):
    likeliest, sampled = (
        counters(zoo.validate(pair, prompts=log(tmp_path), sample_drafts=way)) for way in (False, True)
    )
    assert [ours == theirs for ours, theirs in zip(likeliest, sampled, strict=True)] == [
        "temperature" not in own for own in OWN
    ]


def test_a_trace_keeps_each_records_settings(zoo, pair, tmp_path):
    prompts, trace = log(tmp_path), tmp_path / "trace"
    recorded(pair.target, trace, prompts)
    direct, replayed = (
        zoo.validate(pair, prompts=prompts),
        eaglekit.validate(None, pair.draft, trace=trace, prompts=prompts),
    )
    assert (counters(replayed), replayed.fingerprints) == (counters(direct), direct.fingerprints)
    assert "Sampling: greedy, except where a record states its own." in eaglekit.render(replayed).splitlines()[:4]
    assert REGEX.encode() not in trace.read_bytes() and REGEX not in eaglekit.render(replayed, "json")
    for other in ({"prompts": log(tmp_path, OWN[::-1], "other.jsonl")}, {"decoding": Decoding(temperature=0)}):
        with pytest.raises(EaglekitError, match="The trace does not match"):
            eaglekit.validate(None, pair.draft, trace=trace, **other)


def test_a_baseline_hands_on_its_sampling_and_knows_the_records_own(zoo, pair, tmp_path):
    tuned, stored = with_defaults(pair, tmp_path, temperature=0.9), tmp_path / "baseline.json"
    stored.write_text(eaglekit.render(zoo.validate(tuned, temperature=0, presence_penalty=1), "json"))
    gated = {"gates": Gates(baseline=stored)}
    assert zoo.validate(tuned, options=gated).baseline.change == 0
    eaglekit.record(tuned.target, tmp_path / "t", prompts=Prompts(file=zoo.prompts), baseline=stored)
    assert eaglekit.validate(None, pair.draft, trace=tmp_path / "t", **gated).baseline.change == 0
    records = [json.loads(line) | {"top_k": 5} for line in zoo.prompts.read_text().splitlines()]
    with pytest.raises(EaglekitError, match="the records' own sampling"):
        zoo.validate(tuned, prompts=Prompts(file=write_prompts(tmp_path / "own.jsonl", records)), options=gated)


def test_what_an_earlier_release_stored_keeps_its_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "stored", symlinks=True))
    own = {"repetition_penalty": 1.9, "bad_words": ["a"]}
    write_prompts(
        Path("prompts.jsonl"), [json.loads(line) | own for line in Path("prompts.jsonl").read_text().splitlines()]
    )
    generation = Path("target/generation_config.json")
    generation.write_text(json.dumps(json.loads(generation.read_text()) | {"temperature": 1.5}))
    given = {"prompts": Prompts(file="prompts.jsonl"), "gates": Gates(baseline=Path("baseline.json"))}
    for report in (
        eaglekit.validate("target", "eagle3", **given),
        eaglekit.validate(None, "eagle3", trace="greedy.trace", **given),
    ):
        assert (report.passed, report.baseline.change) == (True, 0)
        assert "greedy, as stored, whatever the records state" in eaglekit.render(report)


def test_the_launch_command_starts_the_sampling_that_was_measured(zoo, pair, tmp_path):
    def launch(pair, **decoding):
        return zoo.validate(pair, options={"engine": "vllm"}, **decoding).engines[0].launch

    tuned, flag = with_defaults(pair, tmp_path, temperature=0.7, repetition_penalty=1.1), "--override-generation-config"
    assert flag_of(launch(pair), flag) == {"temperature": 0}
    assert flag_of(launch(tuned), flag) is None
    assert flag_of(launch(tuned, temperature=0, repetition_penalty=1), flag) == {
        "temperature": 0,
        "repetition_penalty": 1,
    }
    assert "--generation-config vllm" in launch(tuned, generation_config="none")
    assert flag_of(launch(tuned, sample_drafts=True), "--speculative-config")["draft_sample_method"] == "probabilistic"
    assert flag not in eaglekit.check(pair.draft, pair.target, engines=["vllm"]).engines[0].launch


def test_each_target_of_a_comparison_samples_by_its_own_defaults(zoo, pair, tmp_path):
    targets = [pair.target, with_defaults(pair, tmp_path, temperature=0.7).target]
    report = zoo.validate(replace(pair, target=targets))
    assert [child.settings["temperature"] for child in report.reports] == [0, 0.7]
    assert "Sampling: temperature 0.7." in eaglekit.render(report)


def test_sglangs_penalty_is_another_and_a_trace_of_vllms_cannot_stand_for_it(zoo, pair, tmp_path):
    eaglekit.convert(pair.draft, tmp_path / "out", pair.target, options=eaglekit.Conversion(engines=("sglang",)))
    pair, options = replace(pair, draft=tmp_path / "out"), {"engine": "sglang"}
    as_sglang = zoo.validate(pair, repetition_penalty=1.6, options=options)
    assert as_sglang.passed and counters(as_sglang) != counters(zoo.validate(pair, repetition_penalty=1.6))
    assert zoo.validate(pair, options=options).settings["as_sglang"] is None
    decoding = Decoding(repetition_penalty=1.6, max_new_tokens=NEW_TOKENS)
    for engine, expected in (("vllm", {Code.TRACE_MISMATCH}), ("sglang", set())):
        recorded(pair.target, tmp_path / "t", Prompts(file=zoo.prompts), decoding=decoding, engine=engine)
        assert codes(eaglekit.validate(None, pair.draft, trace=tmp_path / "t", **options)) == expected


@pytest.mark.parametrize(
    "own", [{"repetition_penalty": 3, "presence_penalty": 2}, {"regex": "[0-9]{20}"}, {"temperature": 3}], ids=str
)
def test_logged_answers_are_the_targets_own_under_their_requests_settings(zoo, pair, tmp_path, own):
    own = {"temperature": 0} | own
    trace = recorded(pair.target, tmp_path / "t", log(tmp_path, [own] * 6))

    def logged(settings):
        records = (
            {"prompt_token_ids": r.prompt_ids(), "token_ids": r.output_ids()} | settings for r in trace.recordings
        )
        prompts = Prompts(file=write_prompts(tmp_path / "answers.jsonl", records), answers="logged")
        return eaglekit.validate(pair.target, pair.draft, prompts=prompts, runtime=runtime()).answers.fit

    assert (logged(own).seems_foreign, logged({"temperature": 0}).seems_foreign) == (False, True)


def test_a_server_is_told_every_setting():
    own = Sampling(presence_penalty=1, logit_bias=((5, 2.0),), stop=("a",), grammar=("choice", '["a.", "b"]'))
    for body in (vllm_body(own), sglang_body(own)):
        assert (body["presence_penalty"], body["frequency_penalty"], body["repetition_penalty"]) == (1, 0, 1)
        assert (body["logit_bias"], body["stop"]) == ({"5": 2}, ["a"])
    assert (vllm_body(own)["structured_outputs"], sglang_body(own)["regex"]) == ({"choice": ["a.", "b"]}, r"a\.|b")


@pytest.mark.parametrize(
    ("own", "said"), [({"regex": "(a"}, "cannot compile the regex"), ({"logit_bias": {"64": 1}}, "not below 64")]
)
def test_a_setting_that_the_target_cannot_take(zoo, pair, tmp_path, own, said):
    with pytest.raises(EaglekitError, match=said):
        zoo.validate(pair, prompts=log(tmp_path, [own]))


def test_a_grammar_without_xgrammar_stops_the_run(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgrammar", None)
    with pytest.raises(EaglekitError, match="`grammar` extra"):
        zoo.validate(pair, prompts=log(tmp_path))


def test_a_generation_config_out_of_range(zoo, pair, tmp_path):
    broken = with_defaults(pair, tmp_path, top_p=7)
    with pytest.raises(EaglekitError, match="top_p is 7"):
        zoo.validate(broken)
    assert zoo.validate(broken, generation_config="none").passed
