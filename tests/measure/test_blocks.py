"""Block drafters: live, replay and the oracle count the same rounds, at any k."""

import pytest
import torch

import eaglekit
from eaglekit import Code, EaglekitError, Prompts, Tree
from eaglekit.drafters.dflash.model import DFlashModel
from tests.support import block_oracle, blocks, drafters, oracle
from tests.support.simulated_gpu import simulated_gpus
from tests.support.zoo import (
    TEXTS,
    assert_close,
    assert_live_equals_replay,
    assert_mixed,
    codes,
    counters,
    oracle_counters,
    runtime,
    write_log,
)

TRAINED = ["dflash", "dflash-mixed", "dflash-own-tables", "dspark", "dspark-rnn", "dflash2"]


@pytest.mark.parametrize("variant", blocks.VARIANTS)
def test_logits_are_the_oracles(zoo, tmp_path, variant):
    config, weights = blocks.random_drafter(variant)
    model, recording = zoo.target("llama")[0], zoo.first_recording()
    tokens, answer = torch.from_numpy(recording.tokens.array()).long()[None], recording.answer
    _, hidden = oracle.target_pass(model, tokens)
    anchors = range(answer.prompt_tokens, answer.prompt_tokens + answer.output_tokens - 1)
    by_row = torch.cat([block_oracle.forced_logits(model, config, weights, hidden, tokens, a, 4) for a in anchors])
    found = zoo.logits(drafters.save(tmp_path, config, weights), k=4)
    assert_close(found[..., oracle.token_ids(weights, by_row.shape[-1])], by_row.transpose(0, 1))


@pytest.mark.quick(2)
@pytest.mark.parametrize("variant", TRAINED)
def test_counters(zoo, variant):
    pair = zoo.pair("llama", variant)
    report = assert_live_equals_replay(zoo, pair, k=4, max_k=4)
    assert_mixed(report.acceptance)
    assert counters(report) == oracle_counters(pair, k=4)


@pytest.mark.quick(1)
@pytest.mark.parametrize("variant", ["dflash", "dflash-sliding", "dspark"])
def test_every_k_of_one_run_is_that_ks_own(zoo, variant):
    pair = zoo.pair("llama", variant)
    chains = zoo.validate(pair, max_k=7).acceptance.by_k
    for k in (1, 2, 7):
        live = zoo.validate(pair, live=True, k=k, max_k=k)
        assert counters(live)[:2] == oracle_counters(pair, k=k, texts=TEXTS[:2])
        assert (chains[k - 1].drafts, chains[k - 1].accepted_per_position) == (
            live.acceptance.drafts,
            live.acceptance.accepted_per_position,
        )


@pytest.mark.parametrize(("variant", "is_causal"), [("dflash", False), ("dflash-sliding", True)])
def test_only_the_rounds_that_are_reached_are_drafted(zoo, monkeypatch, variant, is_causal):
    drafted, propose = [], DFlashModel.propose

    def noting(self, state, k, *rest):
        drafted.extend([k] * len(state.outputs))
        propose(self, state, k, *rest)

    pair = zoo.pair("llama", variant)
    monkeypatch.setattr(DFlashModel, "propose", noting)
    acceptance = zoo.validate(pair).acceptance
    if is_causal:
        assert set(drafted) == {5}
        assert len(drafted) < sum(request.output_tokens - 1 for request in acceptance.requests)
    else:
        assert [drafted.count(chain.k) for chain in acceptance.by_k] == [chain.drafts for chain in acceptance.by_k]


@pytest.mark.quick(1)
@pytest.mark.parametrize("variant", ["dspark", "dflash2"])
def test_sampled_drafts_agree_statistically(zoo, variant):
    pair = zoo.pair("llama", variant)
    options = {"prompts": Prompts(file=zoo.many), "max_k": 3, "temperature": 0.3, "sample_drafts": True}
    live, replayed = (zoo.validate(pair, live=live, **options).acceptance for live in (True, False))
    assert live.acceptance_length > 1.15
    assert live.interval[0] < replayed.interval[1] and replayed.interval[0] < live.interval[1]


def test_logged_answers_give_the_same_rounds(zoo, tmp_path):
    pair = zoo.pair("llama", "dflash")
    logged = zoo.validate(pair, prompts=Prompts(file=write_log(tmp_path / "log.jsonl", zoo.trace()), answers="logged"))
    assert [drafts for drafts, _ in counters(logged)] == [drafts for drafts, _ in counters(zoo.validate(pair))]


@pytest.mark.quick(1)
@pytest.mark.parametrize("variant", ["dflash-mixed", "dspark-rnn", "dflash2", "mla"])
def test_no_operation_mixes_devices(zoo, variant):
    pair, options = zoo.pair("llama", variant), {"max_new_tokens": 8, "max_k": 3}
    expected = counters(zoo.validate(pair, **options))
    with simulated_gpus():
        on_gpu = {"runtime": runtime(device="cuda", dtype="float32")}
        assert counters(assert_live_equals_replay(zoo, pair, options=on_gpu, **options)) == expected


def test_k_is_held_against_the_trained_block(zoo):
    pair = zoo.pair("llama", "dflash")
    assert Code.BLOCK_SIZE in codes(zoo.validate(pair, k=5), "warning")
    assert Code.BLOCK_SIZE in codes(zoo.validate(pair, k=3), "info")
    assert Code.BLOCK_SIZE not in {finding.code for finding in zoo.validate(pair, k=4).findings}
    assert Code.BLOCK_SIZE in codes(eaglekit.check(pair.draft, pair.target, k=5), "warning")


def test_a_tree_is_refused(zoo):
    with pytest.raises(EaglekitError, match="takes no tree"):
        zoo.validate(zoo.pair("llama", "dflash"), tree=Tree(3, 2, 5))
