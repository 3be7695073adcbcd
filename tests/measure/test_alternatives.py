"""n-gram lookup and draft models: against plain Python, live against replay, and their verdicts."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Prompts, Serving, Tree
from eaglekit.drafters.alternatives import Lookup
from eaglekit.measure.lookup import NgramIndex
from eaglekit.measure.tally import walk
from eaglekit.trace.format import read_trace
from tests.support import oracle, targets
from tests.support.layouts import edit_config
from tests.support.zoo import (
    FINE,
    STOP,
    assert_live_equals_replay,
    assert_mixed,
    codes,
    counters,
    runtime,
    write_prompts,
)

SHORT = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}


def searched(tokens, lookup, k, takes_earliest):
    for length in range(lookup.longest, lookup.shortest - 1, -1):
        if ends := [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]:
            found = tokens[ends[0 if takes_earliest else -1] :][:k]
            break
    else:
        found = []
    return found if takes_earliest else (found + tokens[-1:] * k)[:k]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 2), st.booleans())
def test_the_index_finds_what_a_search_does(tokens, shortest, more, takes_earliest):
    lookup = Lookup(shortest, shortest + more)
    index = NgramIndex(lookup, takes_earliest=takes_earliest)
    for known in range(1, len(tokens) + 1, 1 + more):
        assert index.drafts(tokens, known, 4) == searched(tokens[:known], lookup, 4, takes_earliest)


@pytest.mark.parametrize("engine", ["vllm@0.31", "vllm@0.36"])
def test_a_lookup_live_and_replayed(zoo, pair, engine):
    report = assert_live_equals_replay(zoo, replace(pair, draft="ngram"), options={"engine": engine}, **SHORT)
    acceptance = report.acceptance
    assert_mixed(acceptance)
    assert report.passed and report.ngram is None
    assert (acceptance.drafts < acceptance.passes) == (engine == "vllm@0.31")
    assert acceptance.tokens_per_pass == 1 + acceptance.accepted / acceptance.passes
    assert '"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2' in report.next_steps[0].command


def test_a_lookup_that_never_matches_is_measured_all_the_same(zoo):
    report = eaglekit.validate(
        None, "ngram", trace=zoo.trace(), engine="vllm@0.31", decoding=Decoding(prompt_lookup_min=60)
    )
    assert (report.passed, report.acceptance.drafts, report.acceptance.tokens_per_pass) == (True, 0, 1)
    assert all(eaglekit.render(report, format) for format in ("text", "html", "markdown"))


def test_rounds_without_a_match_do_not_lift_a_lookup_in_the_ranking(zoo, pair):
    decoding = Decoding(prompt_lookup_min=3)
    report = eaglekit.validate(None, ["ngram", pair.draft], trace=zoo.trace(), engine="vllm@0.31", decoding=decoding)
    by_name = {child.name: child.acceptance for child in report.reports}
    best, other = (child.acceptance for child in report.reports)
    assert by_name["ngram"].acceptance_length > by_name["ngram"].tokens_per_pass
    assert report.reports[1].standing.change == pytest.approx(other.tokens_per_pass / best.tokens_per_pass - 1)
    assert f"{by_name['ngram'].tokens_per_pass:.3f}" in eaglekit.render(report).partition("Tokens a pass")[2]


def test_every_validate_says_when_a_lookup_would_be_faster(zoo, pair, tmp_path, cli):
    assert not zoo.validate(pair).ngram.is_faster
    log = write_prompts(
        tmp_path / "log.jsonl", ({"prompt": f"{n} abcdefgh" * 2, "regex": "(abcdefgh){3}"} for n in range(4))
    )
    for live in (False, True):
        report = zoo.validate(pair, prompts=Prompts(file=log), live=live, options={"as_trained": True})
        assert report.ngram.is_faster and "n-gram lookup would be faster" in eaglekit.render(report)
    alone = zoo.validate(replace(pair, draft="ngram"), prompts=Prompts(file=log))
    assert alone.acceptance.tokens_per_pass == report.ngram.tokens_per_pass


def test_a_lookup_reuses_any_cached_trace(zoo, pair):
    cached = {"options": {"runtime": runtime(cache=True)}}
    zoo.validate(pair, **cached)
    assert zoo.validate(replace(pair, draft="ngram"), **cached).trace.reused


@pytest.mark.parametrize("engine", ["sglang", "trtllm"])
def test_another_engines_lookup_gets_no_figure(zoo, engine):
    report = eaglekit.validate(None, "ngram", trace=zoo.trace(), engine=engine)
    assert (report.exit_code, codes(report), report.acceptance) == (2, {Code.NOT_COVERED}, None)


@pytest.fixture(scope="module")
def small(zoo, tmp_path_factory):
    """A model that often agrees with the target, and its folder."""
    model, folder = targets.fine_tuned(zoo.target("llama")[0]), tmp_path_factory.mktemp("small")
    model.save_pretrained(folder)
    targets.save_tokenizer(folder)
    return model, folder


def drafted_by(model, recording, k, skipped=0):
    tokens, answer = recording.tokens.array().tolist(), recording.answer
    guesses = [0] * skipped + oracle.target_pass(model, torch.tensor([tokens[skipped:]]))[0][0].argmax(-1).tolist()
    right = [guess == token for guess, token in zip(guesses, tokens[1:], strict=False)][answer.prompt_tokens :]
    accepted = walk([[*right[slot : slot + k], False].index(False) for slot in range(answer.output_tokens - 1)], k)
    return len(accepted), tuple(sum(count > position for count in accepted) for position in range(k))


@pytest.mark.parametrize(("engine", "skipped", "said"), [("vllm", 0, "draft_model"), ("sglang", 1, "STANDALONE")])
def test_a_draft_model_is_what_transformers_makes_of_it(zoo, pair, small, engine, skipped, said):
    report = assert_live_equals_replay(zoo, replace(pair, draft=small[1]), options={"engine": engine})
    assert_mixed(report.acceptance)
    assert counters(report) == [drafted_by(small[0], each, 3, skipped) for each in read_trace(zoo.trace()).recordings]
    assert report.passed and said in report.next_steps[0].command


@pytest.mark.quick(1)
@pytest.mark.parametrize("family", ["gemma3", "qwen2", "gpt-oss", "hybrid"])
def test_a_model_of_any_family_drafts_for_itself_without_a_fault(zoo, pair, family):
    itself = replace(pair, target=zoo.target(family)[1], draft=zoo.target(family)[1])
    assert zoo.validate(itself).acceptance.acceptance_length == 4
    if family in ("gpt-oss", "hybrid"):
        with pytest.raises(EaglekitError, match="--live"):
            zoo.validate(itself, live=True)
    else:
        assert zoo.validate(itself, live=True).acceptance.acceptance_length == 4


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "more",
    [{"temperature": 1, "repetition_penalty": 1.3}, {"options": {"serving": Serving(kv_cache_dtype="fp8")}}],
    ids=str,
)
def test_a_draft_model_under_other_settings(zoo, pair, small, more):
    assert_mixed(assert_live_equals_replay(zoo, replace(pair, draft=small[1]), **more).acceptance)


def verdicts(draft, target):
    report = eaglekit.check(draft, target)
    return codes(report), {each.engine: each.verdict for each in report.engines or ()}


def test_the_verdicts_on_a_draft_model(zoo, target, small, tmp_path):
    expected = {"vllm@0.14": STOP, "vllm@0.15": FINE, "sglang@1.0": FINE, "llamacpp": "unknown"}
    assert expected.items() <= verdicts(small[1], target)[1].items()
    assert "STANDALONE" in eaglekit.check(small[1], target, engines=["sglang"]).engines[0].launch
    assert verdicts(zoo.target("hybrid")[1], target)[0] == {Code.NO_ENGINE}
    assert eaglekit.validate(None, small[1], trace=zoo.trace(), engine="sglang").exit_code == 2  # no tokenizer

    short = shutil.copytree(small[1], tmp_path / "short")
    edit_config(short, max_position_embeddings=32)
    assert verdicts(short, target)[1]["sglang@1.0"] == STOP
    assert codes(eaglekit.validate(None, short, trace=zoo.trace())) == {Code.CONTEXT}


def test_a_draft_model_must_have_the_targets_tokens(target, small, tmp_path):
    targets.make_target("shallow", tmp_path / "wider", vocab_size=72)
    assert verdicts(tmp_path / "wider", target)[0] == {Code.WRONG_TARGET}
    file = shutil.copytree(small[1], tmp_path / "renamed") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["added_tokens"][-1]["content"] = "<other>"
    file.write_text(json.dumps(tokenizer))
    assert {"vllm@0.36": FINE, "sglang@1.0": STOP}.items() <= verdicts(file.parent, target)[1].items()
    tokenizer["model"]["vocab"] |= {"a": 7, "b": 6}
    file.write_text(json.dumps(tokenizer))
    assert verdicts(file.parent, target)[0] == {Code.WRONG_TARGET}


def test_neither_drafts_a_tree(zoo):
    with pytest.raises(EaglekitError, match="only as a chain"):
        eaglekit.validate(None, "ngram", trace=zoo.trace(), trees=[Tree(2, 2, 4)])
