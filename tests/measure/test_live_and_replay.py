"""Live decoding and replay count the same rounds as each other, and as an oracle that shares no code with them."""

import pytest
import torch

import eaglekit
from eaglekit import Tree
from eaglekit.nn.device import ByDevice
from tests.support import targets
from tests.support.zoo import TEXTS, assert_live_equals_replay, assert_mixed, counters, oracle_counters, runtime

REWINDING = [family for family in targets.FAMILIES if family not in ("hybrid", "shallow")]


@pytest.mark.quick(2)
@pytest.mark.parametrize("family", REWINDING)
def test_families(zoo, family):
    pair = zoo.pair(family, "eagle3")
    report = assert_live_equals_replay(zoo, pair)
    assert_mixed(report.acceptance)
    assert counters(report)[:3] == oracle_counters(pair, texts=TEXTS[:3])
    assert_live_equals_replay(zoo, pair, tree=Tree(3, 3, 7))


@pytest.mark.quick(2)
@pytest.mark.parametrize("variant", ["eagle1", "eagle1-two-layers", "mixed-windows", "llama4", "narrow", "norm-output"])
def test_drafter_variants(zoo, variant):
    pair = zoo.pair("llama", variant)
    report = assert_live_equals_replay(zoo, pair, k=4)
    assert_mixed(report.acceptance)
    assert counters(report) == oracle_counters(pair, k=4)
    assert_live_equals_replay(zoo, pair, tree=Tree(5, 2, 9))


def test_one_replay_gives_every_k(zoo, pair):
    chains = zoo.validate(pair).acceptance.by_k
    assert [chain.k for chain in chains] == [1, 2, 3, 4, 5]
    for chain in chains[::2]:
        live = zoo.validate(pair, live=True, k=chain.k).acceptance
        assert (live.drafts, live.accepted_per_position) == (chain.drafts, chain.accepted_per_position)


def test_answers_end_at_a_stop_token_or_the_limit(zoo, pair):
    report = assert_live_equals_replay(zoo, pair, prompts=eaglekit.Prompts(file=zoo.many))
    lengths = {request.output_tokens for request in report.acceptance.requests}
    assert min(lengths) < max(lengths) == 24
    # Engines count accepted tokens before they truncate.
    assert any(1 + r.drafts + r.accepted > r.output_tokens for r in report.acceptance.requests)


def test_a_tree_of_width_one_is_the_chain(zoo, pair):
    chain = counters(zoo.validate(pair, k=4))
    assert counters(assert_live_equals_replay(zoo, pair, tree=Tree(4, 1, 5))) == chain


def test_a_wide_tree_accepts_more_than_the_chain(zoo, pair):
    tree = assert_live_equals_replay(zoo, pair, tree=Tree(6, 10, 60)).acceptance
    assert tree.acceptance_length > zoo.validate(pair, k=6).acceptance.acceptance_length + 0.3
    assert tree.draft_tokens == 59 * tree.drafts


def test_a_tree_that_keeps_every_first_choice_accepts_what_they_cover(zoo, pair):
    """With one step as wide as the draft vocabulary, a round fails only on a token outside it."""
    full = zoo.pair("llama", "eagle1")
    assert zoo.validate(full, tree=Tree(1, 64, 65)).acceptance.acceptance_length == 2


def test_batches_passes_and_blocks_change_nothing(zoo, monkeypatch):
    pair = zoo.pair("llama", "mixed-windows")
    whole = counters(zoo.validate(pair))
    monkeypatch.setattr("eaglekit.target.generate.prefill._SEGMENT_TOKENS", 5)
    monkeypatch.setattr("eaglekit.drafters.proposer.LOGITS_AT_ONCE", 300)
    sizes = {
        "target.generate.prefill._PASS_TOKENS": 7,
        "measure.replay.cache._SCORES_AT_ONCE": 600,
        "measure.replay.batch._SLOTS_AT_ONCE": 100,
        # As on a GPU, where finished rows run on between syncs.
        "target.generate.generator.STEPS_BETWEEN_SYNCS": 16,
        "measure.live.speculator.STEPS_BETWEEN_SYNCS": 16,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"eaglekit.{name}", ByDevice(cpu=size, accelerator=size))
    assert counters(assert_live_equals_replay(zoo, pair, options={"runtime": runtime(batch_size=4)})) == whole


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "options", [{}, {"tree": Tree(3, 2, 5)}, {"temperature": 0.7, "top_p": 0.9, "sample_drafts": True}], ids=str
)
def test_no_tensor_is_made_on_the_default_device(zoo, pair, options):
    expected = counters(zoo.validate(pair, live=True, **options))
    with torch.device("meta"):
        assert counters(zoo.validate(pair, live=True, **options)) == expected


def test_bfloat16_agrees_statistically(zoo, pair):
    prompts = eaglekit.Prompts(file=zoo.many)
    exact = zoo.validate(pair, prompts=prompts).acceptance
    report = zoo.validate(pair, prompts=prompts, live=True, options={"runtime": runtime(dtype="bfloat16")})
    assert report.passed
    assert exact.interval[0] < report.acceptance.acceptance_length < exact.interval[1]
