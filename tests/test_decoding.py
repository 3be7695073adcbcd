"""Live decoding and replay count the same rounds as each other, and as an oracle that shares no code with them."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import eaglekit
from eaglekit import Code, EaglekitError, Tree
from eaglekit.measure import live as live_loop
from eaglekit.measure.live import Speculator
from eaglekit.measure.live_cache import LiveCache
from eaglekit.measure.replay_batch import ReplayBatch
from eaglekit.models.device import ByDevice
from eaglekit.models.layers import DecoderLayer
from eaglekit.models.proposer import Proposer
from eaglekit.runner.generate import Generator
from eaglekit.runner.target_model import TargetModel
from eaglekit.spec.drafter import Drafter
from tests.support import drafters, oracle, targets
from tests.support.zoo import TEXTS, assert_mixed, codes, counters, oracle_counters, prompt_tokens, runtime

REWINDING = [family for family in targets.FAMILIES if family not in ("hybrid", "shallow")]


def assert_live_equals_replay(zoo, pair, **options):
    live, replayed = zoo.validate(pair, live=True, **options), zoo.validate(pair, **options)
    assert counters(live) == counters(replayed)
    assert live.live.identical_share == 1
    return replayed


@pytest.mark.parametrize("family", REWINDING)
def test_families(zoo, family):
    pair = zoo.pair(family, "eagle3")
    report = assert_live_equals_replay(zoo, pair)
    assert_mixed(report.acceptance)
    assert counters(report)[:3] == oracle_counters(pair, texts=TEXTS[:3])
    assert_live_equals_replay(zoo, pair, tree=Tree(3, 3, 7))


@pytest.mark.parametrize("variant", ["eagle1", "eagle1-two-layers", "mixed-windows", "llama4", "narrow", "norm-output"])
def test_drafter_variants(zoo, variant):
    pair = zoo.pair("llama", variant)
    report = assert_live_equals_replay(zoo, pair, k=4)
    assert_mixed(report.acceptance)
    assert counters(report) == oracle_counters(pair, k=4)
    assert_live_equals_replay(zoo, pair, tree=Tree(5, 2, 9))


@pytest.mark.parametrize("variant", drafters.VARIANTS)
def test_every_option_gives_the_oracles_logits(zoo, tmp_path, variant):
    config, weights = drafters.random_drafter(variant)
    ours = zoo.logits(drafters.save(tmp_path, config, weights))
    torch.testing.assert_close(ours, zoo.oracle_logits(config, weights), atol=2e-4, rtol=1e-4)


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
    monkeypatch.setattr("eaglekit.runner.prefill._SEGMENT_TOKENS", 5)
    monkeypatch.setattr("eaglekit.models.proposer._LOGITS_AT_ONCE", 300)
    sizes = {
        "runner.prefill._PASS_TOKENS": 7,
        "measure.replay_cache._SCORES_AT_ONCE": 600,
        "measure.replay_batch._SLOTS_AT_ONCE": 100,
        # As on a GPU, where finished rows run on between looks.
        "runner.generate.STEPS_BETWEEN_LOOKS": 16,
        "measure.live.STEPS_BETWEEN_LOOKS": 16,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(f"eaglekit.{name}", ByDevice(cpu=size, accelerator=size))
    assert counters(assert_live_equals_replay(zoo, pair, options={"runtime": runtime(batch_size=4)})) == whole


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


def test_an_offloaded_target_gives_the_same_counters(zoo, pair, monkeypatch):
    expected, places, build = counters(zoo.validate(pair)), set(), TargetModel.__init__

    def watched(self, model, *others):
        places.update(model.hf_device_map.values())
        build(self, model, *others)

    monkeypatch.setattr(TargetModel, "__init__", watched)
    report = zoo.validate(pair, live=True, options={"runtime": runtime(max_memory={"cpu": "150KB"})})
    assert places == {"cpu", "disk"}
    assert counters(report) == expected


def test_a_hybrid_target_replays_and_refuses_live(zoo):
    pair = zoo.pair("hybrid", "eagle3")
    report = zoo.validate(pair)
    assert_mixed(report.acceptance)
    assert counters(report)[:3] == oracle_counters(pair, texts=TEXTS[:3])
    with pytest.raises(EaglekitError, match="cannot rewind"):
        zoo.validate(pair, live=True)


def test_yarn_can_be_switched_on(zoo, pair):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
    options = {"serving": eaglekit.Serving(hf_overrides={"rope_scaling": yarn})}
    report = assert_live_equals_replay(zoo, pair, options=options)
    scaled = transformers.AutoModelForCausalLM.from_pretrained(pair.target, rope_parameters=yarn | {"rope_theta": 1e4})
    assert counters(report) == oracle_counters(replace(pair, model=scaled)) != oracle_counters(pair)


def test_a_drafter_with_less_padding_than_its_target(zoo, pair, tmp_path):
    config, weights = drafters.random_drafter("full-vocabulary", vocab_size=60, draft_vocab_size=60, has=["embedding"])
    weights["embed_tokens.weight"] = pair.model.get_input_embeddings().weight.detach()[:60]
    draft = drafters.save(tmp_path / "draft", config, weights)
    assert Code.VOCABULARY_PADDED in codes(eaglekit.check(draft, pair.target), "warning")
    assert eaglekit.convert(
        draft, tmp_path / "out", pair.target, options=eaglekit.Conversion(engines=("vllm@0.11",))
    ).passed
    unpadded = zoo.oracle_logits(config, weights | {"embed_tokens.weight": pair.model.get_input_embeddings().weight})
    torch.testing.assert_close(zoo.logits(tmp_path / "out", "vllm@0.11"), unpadded, atol=2e-4, rtol=1e-4)


def test_a_target_without_a_chat_template_gets_the_text(zoo, pair, tmp_path):
    bare = shutil.copytree(pair.target, tmp_path / "bare")
    targets.save_tokenizer(bare, template=None)
    report = assert_live_equals_replay(zoo, replace(pair, target=bare))
    assert [request.prompt_tokens for request in report.acceptance.requests] == list(map(len, TEXTS))


def without_last_residual(forward, layer, *arguments, **options):
    outputs = []
    with layer.mlp.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        forward(layer, *arguments, **options)
    return outputs[0]


def with_a_final_norm(run_layers, *arguments):
    hidden = run_layers(*arguments)
    return torch.rms_norm(hidden, hidden.shape[-1:])


def into_a_copy(rewind, cache, count):
    return rewind(replace(cache, caches=copy.deepcopy(cache.caches)), count)


def as_absolute_ids(token_ids, drafter):
    return token_ids(drafter) - np.arange(drafter.draft_vocab_size)


# A drafter, a function of the package, and what replaces it. The replacement is given the right function first.
MISTAKES = {
    "lost last residual": ("eagle1", DecoderLayer, "forward", without_last_residual),
    "added final norm": ("eagle1", Proposer, "run_layers", with_a_final_norm),
    "unshifted inputs in replay": (
        "eagle3",
        ReplayBatch,
        "following_tokens",
        lambda right, batch: right(batch).roll(1),
    ),
    "unshifted inputs in live": ("eagle3", live_loop, "following_tokens", lambda _right, prompt, _first: prompt),
    "rejected drafts left in the cache": ("eagle3", LiveCache, "rewind", into_a_copy),
    "absolute d2t": ("eagle3", Drafter, "token_ids", as_absolute_ids),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_decoder_mistakes_are_caught(zoo, monkeypatch, mistake):
    variant, owner, name, wrong = MISTAKES[mistake]
    pair = zoo.pair("llama", variant)

    def agrees():
        live, replayed = zoo.validate(pair, live=True), zoo.validate(pair)
        logits = torch.allclose(zoo.logits(pair.draft), zoo.oracle_logits(pair.config, pair.weights), atol=1e-3)
        return logits and counters(live) == counters(replayed) == oracle_counters(pair)

    assert agrees()
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: wrong(right, *arguments, **options))
    assert not agrees()


def test_live_tells_a_real_difference_from_a_near_tie(zoo, pair, monkeypatch, tmp_path):
    verify = Speculator.verify

    def with_other_tokens(*arguments):
        verified = verify(*arguments)
        return replace(verified, tokens=verified.tokens ^ 1)

    monkeypatch.setattr(Speculator, "verify", with_other_tokens)
    report = zoo.validate(pair, live=True)
    assert Code.OUTPUT_DIFFERS in codes(report)
    assert report.live.differences == 6

    # Give each token a twin with the same logit, so that swapping the two is a tie.
    model = targets.make_target("llama", tmp_path / "twins")
    model.lm_head.weight.data[1::2] = model.lm_head.weight.data[::2]
    model.save_pretrained(tmp_path / "twins")
    report = zoo.validate(replace(pair, target=tmp_path / "twins"), live=True)
    assert Code.OUTPUT_DIFFERS in codes(report, "warning") - codes(report)
    assert (report.live.near_ties, report.live.identical_share) == (6, 0)


def test_the_recorded_answer_is_transformers_own(zoo, pair):
    from eaglekit.trace.format import read_trace

    recording = read_trace(zoo.trace()).recordings[4]
    tokens, prompt = recording.tokens.array().tolist(), prompt_tokens(TEXTS[4])
    assert tokens == oracle.continuation(pair.model, prompt, len(tokens) - len(prompt))
    *boundaries, final = oracle.target_pass(pair.model, torch.tensor([tokens]))[1]
    expected = torch.cat([final, *boundaries])[:, : recording.features.shape[1]]
    torch.testing.assert_close(torch.from_numpy(recording.features.array()), expected, atol=1e-4, rtol=1e-4)
