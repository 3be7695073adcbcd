"""The target gives transformers' own answers, however it is placed, scaled or prompted."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers

import eaglekit
from eaglekit import EaglekitError, Tree
from eaglekit.target.generate.generator import Generator
from eaglekit.trace.format import read_trace
from tests.support import oracle, targets
from tests.support.zoo import (
    TEXTS,
    assert_live_equals_replay,
    assert_mixed,
    counters,
    oracle_counters,
    prompt_tokens,
)


def test_a_batch_is_halved_when_memory_runs_out(zoo, pair, monkeypatch):
    expected, sizes, generate = counters(zoo.validate(pair)), [], Generator.generate

    def limited(self, requests, advanced):
        sizes.append(len(requests))
        if len(requests) > limit:
            raise torch.OutOfMemoryError
        return generate(self, requests, advanced)

    monkeypatch.setattr(Generator, "generate", limited)
    limit = 1
    assert counters(zoo.validate(pair)) == expected
    assert sizes == [6, 3, 1, 1, 1, 1, 1, 1]
    limit = 0
    with pytest.raises(EaglekitError, match="Out of memory with a single request"):
        zoo.validate(pair)


def test_a_hybrid_target_runs_live_but_is_not_timed(zoo):
    pair = zoo.pair("hybrid", "eagle3")
    report = zoo.validate(pair)
    assert_mixed(report.acceptance)
    assert counters(report)[:3] == oracle_counters(pair, texts=TEXTS[:3])
    live = zoo.validate(pair, live=True)
    assert counters(live) == counters(report)
    assert (live.live.identical_share, live.live.speedup) == (1, None)
    assert live.acceptance.speedup_source != "measured"
    with pytest.raises(EaglekitError, match="cannot rewind"):
        zoo.validate(pair, live=True, tree=Tree(2, 2, 4))


def test_yarn_can_be_switched_on(zoo, pair):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
    options = {"serving": eaglekit.Serving(hf_overrides={"rope_scaling": yarn})}
    report = assert_live_equals_replay(zoo, pair, options=options)
    scaled = transformers.AutoModelForCausalLM.from_pretrained(pair.target, rope_parameters=yarn | {"rope_theta": 1e4})
    assert counters(report) == oracle_counters(replace(pair, model=scaled)) != oracle_counters(pair)


def test_a_target_without_a_chat_template_gets_the_text(zoo, pair, tmp_path):
    bare = shutil.copytree(pair.target, tmp_path / "bare")
    targets.save_tokenizer(bare, template=None)
    report = assert_live_equals_replay(zoo, replace(pair, target=bare))
    assert [request.prompt_tokens for request in report.acceptance.requests] == list(map(len, TEXTS))


def test_the_recorded_answer_is_transformers_own(zoo, pair):
    recording = read_trace(zoo.trace()).recordings[4]
    tokens, prompt = recording.tokens.array().tolist(), prompt_tokens(TEXTS[4])
    assert tokens == oracle.continuation(pair.model, prompt, len(tokens) - len(prompt))
    *by_layer, final = oracle.target_pass(pair.model, torch.tensor([tokens]))[1]
    expected = torch.cat([final, *by_layer])[:, : recording.hidden_states.shape[1]]
    torch.testing.assert_close(torch.from_numpy(recording.hidden_states.array()), expected, atol=1e-4, rtol=1e-4)
