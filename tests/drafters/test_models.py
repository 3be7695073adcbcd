"""Drafters as modules: the oracle's logits and gradients, under the checkpoints' own names."""

import pytest
import torch

import eaglekit
from eaglekit import Code
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.load import ModelLoader
from eaglekit.io.tensors import filled
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.measure.replay.cache import observe_batch
from eaglekit.trace.format import read_trace
from tests.support import drafters, oracle
from tests.support.zoo import CPU, codes


@pytest.mark.parametrize("variant", drafters.VARIANTS)
def test_every_option_gives_the_oracles_logits(zoo, tmp_path, variant):
    config, weights = drafters.random_drafter(variant)
    ours = zoo.logits(drafters.save(tmp_path, config, weights))
    torch.testing.assert_close(ours, zoo.oracle_logits(config, weights), atol=2e-4, rtol=1e-4)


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


@pytest.fixture
def trace(zoo):
    return read_trace(zoo.trace())


def open_variant(folder, variant, target):
    config, weights = drafters.random_drafter(variant)
    trained, _ = open_drafter(drafters.save(folder, config, weights), eaglekit.Overrides(), target)
    return trained.drafter, config, weights


@pytest.mark.parametrize("variant", drafters.VARIANTS)
def test_parameters_have_the_checkpoints_names(trace, tmp_path, variant):
    drafter, _, weights = open_variant(tmp_path, variant, trace.target)
    model = ModelLoader(trace.target, CPU, trainable=True).load(drafter)
    assert model.state_dict().keys() == weights.keys() - {"t2d"} | {"embed_tokens.weight", "lm_head.weight"}


def test_loading_is_strict(trace, tmp_path):
    drafter, _, _ = open_variant(tmp_path, "eagle3", trace.target)
    loader = ModelLoader(trace.target, CPU)
    with pytest.raises(RuntimeError, match=r"Unexpected.*layers\.0\.gate"):
        loader.load(drafter.with_weights({"layers.0.gate": filled((32,), "F32", 1)}))
    with pytest.raises(RuntimeError, match=r"Missing.*norm\.weight"):
        loader.load(drafter.without("norm.weight"))


@pytest.mark.parametrize("variant", ["eagle3", "both-fc-norms", "eagle1-two-layers"])
def test_gradients_are_the_oracles(zoo, trace, tmp_path, variant):
    drafter, config, weights = open_variant(tmp_path, variant, trace.target)
    model = ModelLoader(trace.target, CPU, trainable=True).load(drafter)
    recording = trace.recordings[0]
    state, _ = observe_batch(model, ReplayBatch([recording], trace.layer_ids, CPU))
    model.logits(state.outputs).square().mean().backward()

    learnt = {name: weight.requires_grad_() for name, weight in weights.items() if weight.is_floating_point()}
    _, head, embeds, states = oracle.slot_inputs(
        zoo.target("llama")[0], config, weights, recording.tokens.array().tolist()
    )
    logits, _ = oracle.draft(config, weights, head, embeds, states)
    logits[0, recording.answer.prompt_tokens - 1 : recording.slot_count].square().mean().backward()
    for name, weight in learnt.items():
        assert weight.grad.abs().max() > 0, name
        torch.testing.assert_close(model.get_parameter(name).grad, weight.grad, atol=1e-5, rtol=1e-3)
