"""Live decoding and replay count the same rounds as each other, and as an oracle that shares no code with them."""

import inspect
import shutil
import textwrap
from dataclasses import replace

import pytest
import torch
import transformers

import eaglekit
from eaglekit import Code, EaglekitError, Tree
from eaglekit.decode import comparison, prefill, replay, slots
from eaglekit.decode.draft_model import DraftModel
from eaglekit.decode.generate import Generator
from eaglekit.decode.live import Speculator
from eaglekit.drafter import Drafter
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
    monkeypatch.setattr(prefill, "_SEGMENT_TOKENS", 5)
    monkeypatch.setattr(prefill, "_PASS_TOKENS", {True: 7})
    monkeypatch.setattr(slots, "_SCORES_AT_ONCE", {True: 600})
    monkeypatch.setattr(replay, "_SLOTS_AT_ONCE", {True: 100})
    monkeypatch.setattr("eaglekit.decode.draft_model._LOGITS_AT_ONCE", 300)
    for module in ("generate", "live"):  # as on a GPU, where finished rows run on between looks
        monkeypatch.setattr(f"eaglekit.decode.{module}.STEPS_BETWEEN_LOOKS", {True: 16})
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
    expected, places, build = counters(zoo.validate(pair)), set(), comparison.TargetModel.__init__

    def watched(self, model, *others):
        places.update(model.hf_device_map.values())
        build(self, model, *others)

    monkeypatch.setattr(comparison.TargetModel, "__init__", watched)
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


def mutate(monkeypatch, owner, name, right, wrong):
    """Put a mistake into the source of one of the package's functions."""
    function = getattr(owner, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    scope = dict(inspect.unwrap(function).__globals__)
    exec(source.replace(right, wrong), scope)
    monkeypatch.setattr(owner, name, scope[name])


MISTAKES = {
    "lost last residual": ("eagle1", DraftModel, "step", "states + self._mlp(", "self._mlp("),
    "added final norm": (
        "eagle1",
        DraftModel,
        "step",
        "    output = ",
        "    states = self._norm(states, None)\n    output = ",
    ),
    "unshifted inputs in replay": ("eagle3", slots.Slots, "__init__", "batch.index + 1", "batch.index"),
    "unshifted inputs in live": (
        "eagle3",
        Speculator,
        "_prefill_drafter",
        "torch.cat([following, first[row, None]])",
        "place.integers(request.tokens)",
    ),
    "rejected drafts left in the cache": (
        "eagle3",
        Speculator,
        "_advance",
        "self._draft_caches.causal(cells, self._bounds)",
        "__import__('copy').deepcopy(self._draft_caches).causal(cells, self._bounds)",
    ),
    "absolute d2t": ("eagle3", Drafter, "token_ids", "ids + self.weights", "self.weights"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_decoder_mistakes_are_caught(zoo, monkeypatch, mistake):
    variant, *mutation = MISTAKES[mistake]
    pair = zoo.pair("llama", variant)

    def agrees():
        live, replayed = zoo.validate(pair, live=True), zoo.validate(pair)
        logits = torch.allclose(zoo.logits(pair.draft), zoo.oracle_logits(pair.config, pair.weights), atol=1e-3)
        return logits and counters(live) == counters(replayed) == oracle_counters(pair)

    assert agrees()
    mutate(monkeypatch, *mutation)
    assert not agrees()


def test_live_tells_a_real_difference_from_a_near_tie(zoo, pair, monkeypatch, tmp_path):
    mutate(monkeypatch, Speculator, "_verify", "chosen.gather(1, path)", "chosen.gather(1, path) ^ 1")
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
    from eaglekit.decode.trace import read_trace

    recording = read_trace(zoo.trace()).recordings[4]
    tokens, prompt = recording.tokens.array().tolist(), prompt_tokens(TEXTS[4])
    assert tokens == oracle.continuation(pair.model, prompt, len(tokens) - len(prompt))
    *boundaries, final = oracle.target_pass(pair.model, torch.tensor([tokens]))[1]
    expected = torch.cat([final, *boundaries])[:, : recording.features.shape[1]]
    torch.testing.assert_close(torch.from_numpy(recording.features.array()), expected, atol=1e-4, rtol=1e-4)
