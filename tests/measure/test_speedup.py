"""Is a drafter worth serving, and at which k?"""

import shutil

import pytest
import torch
import transformers

import eaglekit
from eaglekit import Decoding
from eaglekit.drafters.spec.cost import target_pass_bytes
from eaglekit.drafters.spec.target import open_target
from tests.support import targets
from tests.support.layouts import edit_config


def validated(zoo, pair, **decoding):
    return eaglekit.validate(None, pair.draft, trace=zoo.trace(), decoding=Decoding(**decoding))


def matrix_bytes(weights):
    """In half precision. Only single rows of an embedding are read, and a router is next to nothing."""
    read = (weight for name, weight in weights if weight.dim() > 1 and "embed_tokens" not in name)
    return 2 * sum(weight.numel() for weight in read)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "qwen3-moe", "gpt-oss", "llama4", "deepseek"])
def test_a_pass_over_many_tokens_reads_every_matrix_of_the_real_model(tmp_path, family):
    model_type, options = (targets.FAMILIES | targets.LARGE_FAMILIES)[family]
    config = transformers.AutoConfig.for_model(model_type, **targets.BASE | options)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    target = open_target(tmp_path)
    assert target_pass_bytes(target, tokens=100) == pytest.approx(matrix_bytes(model.named_parameters()), rel=0.03)
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    assert (target_pass_bytes(target) < target_pass_bytes(target, tokens=2)) == has_experts


def test_a_quantized_target_is_cheaper_to_read(target, tmp_path):
    shutil.copy(target / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    head = 2 * targets.VOCABULARY * targets.WIDTH
    assert target_pass_bytes(open_target(tmp_path)) - head == (target_pass_bytes(open_target(target)) - head) / 4


def test_the_estimate_is_from_the_sizes_and_says_so(zoo, pair):
    report = validated(zoo, pair)
    acceptance = report.acceptance
    cost = matrix_bytes(pair.weights.items()) / matrix_bytes(pair.model.named_parameters())
    assert (acceptance.speedup_source, acceptance.draft_cost) == ("estimated", pytest.approx(cost))
    speedups = {chain.k: chain.acceptance_length / (1 + chain.k * cost) for chain in acceptance.by_k}
    assert acceptance.speedup == pytest.approx(speedups[3])
    assert acceptance.best_k == max(speedups, key=speedups.get)
    assert "an estimate" in eaglekit.render(report, "text")
    assert f'"num_speculative_tokens": {acceptance.best_k}' in report.next_steps[0].command


def test_when_nothing_pays_no_k_is_named(zoo, pair):
    report = validated(zoo, pair, draft_cost=0.95)
    assert (report.passed, report.acceptance.best_k) == (True, None)
    assert max(chain.speedup for chain in report.acceptance.by_k) < 1
    assert "Not worth serving" in eaglekit.render(report, "text")
    assert report.next_steps[0].command.startswith("eaglekit diagnose")


def test_a_block_is_drafted_in_one_step(zoo):
    acceptance = validated(zoo, zoo.pair("llama", "dflash"), k=3, max_k=3, draft_cost=0.2).acceptance
    assert [chain.speedup for chain in acceptance.by_k] == [chain.acceptance_length / 1.2 for chain in acceptance.by_k]


def test_a_measured_speed_up_outranks_a_modelled_one(zoo, pair):
    report = zoo.validate(pair, live=True, draft_cost=0.0)
    acceptance, live = report.acceptance, report.live
    assert acceptance.speedup_source == "measured"
    assert acceptance.speedup == pytest.approx(live.tokens_per_second / live.plain_tokens_per_second)
    assert zoo.validate(pair, live=True).acceptance.draft_cost > 0
    assert acceptance.best_k == (3 if acceptance.speedup > 1 else None)
