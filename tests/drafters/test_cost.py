"""The sizes of targets and drafters, held against real models, and a drafter's sizes from its config alone."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from eaglekit import Code, EaglekitError
from eaglekit.drafters.layouts import sizes
from eaglekit.drafters.layouts.sizes import configured_cost
from eaglekit.drafters.spec.cost import draft_model_cost, mtp_cost, target_cost
from eaglekit.drafters.spec.target import describe_target, open_target
from eaglekit.io.fields import Fields
from tests.support import blocks, layouts, targets
from tests.support.drafters import random_drafter, save

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = (
    targets.FAMILIES
    | {name: targets.LARGE_FAMILIES[name] for name in ("deepseek", "nemotron-h")}
    | {"qwen3-next": ("qwen3_next", EXPERTS | LINEAR | {"shared_expert_intermediate_size": 24})}
)
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "vocab_size": 129280,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}


def described(config=targets.BASE, **changes):
    return describe_target("target", Fields(config | changes))


def real_config(family):
    model_type, options = FAMILIES[family]
    return transformers.AutoConfig.for_model(model_type, **targets.BASE | options)


def cached_values(cost, tokens):
    return sum(layers * kind.cached * min(tokens, kind.kept) for kind, layers in cost.attention)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parameters_are_the_real_models(tmp_path, family):
    config = real_config(family)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    matrices = {name: weight.numel() for name, weight in model.named_parameters() if weight.dim() > 1}
    matrices = {name: count for name, count in matrices.items() if "bias" not in name}
    cost = target_cost(open_target(tmp_path))
    assert cost.experts == sum(count for name, count in matrices.items() if ".experts." in name)
    assert cost.parameters == pytest.approx(sum(matrices.values()), rel=0.05)  # routers and convolutions are left out


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma3", "gpt-oss", "llama4"])
def test_the_cache_is_the_real_models(family):
    config = real_config(family)
    with torch.no_grad():
        cache = transformers.AutoModelForCausalLM.from_config(config)(torch.zeros(1, 40, dtype=int)).past_key_values
    # A window's newest token is not cached yet.
    held = sum(2 * layer.keys[0, :, 0].numel() * (layer.keys.shape[2] + layer.is_sliding) for layer in cache.layers)
    stated = json.loads(config.to_json_string())
    assert cached_values(target_cost(described(stated)), 40) == held
    assert cached_values(target_cost(described(stated, layer_types=None)), 40) == held


def test_deepseek_v3_has_its_published_sizes():
    target = described(DEEPSEEK_V3)
    cost, head = target_cost(target), mtp_cost(target).model
    active = cost.dense + cost.experts * cost.chosen_share + cost.head
    assert (cost.parameters, active) == pytest.approx((671e9, 37e9), rel=0.015)
    assert cached_values(cost, 1) == 61 * 576
    assert head.dense + head.experts == pytest.approx(11.5e9, rel=0.015)
    assert (head.layers, cached_values(head, 1), head.head) == (1, 576, cost.head)


def test_a_hybrid_has_states_in_place_of_most_caches():
    target = described(model_type="qwen3_next", **LINEAR)
    cost = target_cost(target)
    assert (cached_values(cost, 1), cost.state_bytes) == (2 * 2 * 16, 6 * (4 * 8 * 8) * 4)
    assert mtp_cost(target).model.state_bytes == 0
    assert draft_model_cost(target).model == cost


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"quant_method": "gptq", "bits": 4}, (0.5, 0.5, False)),
        ({"quant_method": "fp8", "modules_to_not_convert": ["layers.0.self_attn.q_norm"]}, (1, 1, True)),
        ({"quant_method": "mxfp4"}, (2, 0.5, False)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["layers.0.self_attn*"]}, (2, 0.5, True)),
    ],
)
def test_quantized_weights_are_smaller(stated, expected):
    cost = target_cost(described(quantization_config=stated, **EXPERTS))
    assert (cost.dense_bytes, cost.expert_bytes, cost.quantized_activations) == expected
    assert cost.weight_bytes < target_cost(described(**EXPERTS)).weight_bytes


SAVED = [
    (layouts.original, "eagle3"),
    (layouts.original, "eagle1-qwen2"),
    (layouts.specforge, "norm-output"),  # two layouts fit it
    (layouts.angelslim, "other-taps"),
    (layouts.modelopt, "two-layers"),
    (layouts.speculators, "mixed-windows"),
    (layouts.speculators, "eagle1-fc-bias"),
    (layouts.torchspec, "other-taps"),
    (layouts.deepspec, "four-taps"),
    (layouts.nemo, "eagle1"),
    (layouts.mistral, "mistral"),
    (save, "llama4"),
    (save, "mla"),
    (save, "dflash"),
    (save, "dflash2"),
    (blocks.speculators, "dflash-mixed"),
    (blocks.speculators, "dspark"),
    (blocks.speculators, "dflash2"),
    (blocks.deepspec, "dspark"),
    (blocks.specforge_dspark, "dspark"),
    (blocks.modelopt, "dflash-open-window"),
    (blocks.torchspec, "dflash"),
]


@pytest.mark.parametrize(("write", "variant"), SAVED, ids=lambda value: getattr(value, "__name__", value))
def test_a_config_alone_costs_what_its_checkpoint_does(tmp_path, write, variant):
    is_block = variant.startswith(("dflash", "dspark"))
    config, weights = (blocks.random_drafter if is_block else random_drafter)(variant)
    write(tmp_path / "whole", config, weights)
    (file,) = (path for path in (tmp_path / "whole").iterdir() if path.name in ("config.json", "params.json"))
    (tmp_path / "bare").mkdir()
    shutil.copy(file, tmp_path / "bare")

    cost = configured_cost(tmp_path / "whole", described())
    assert cost == configured_cost(tmp_path / "bare", described()) == configured_cost(file, described())
    tables = ("embed", "lm_head", "markov_w", "codebook", "confidence")
    matrices = [weight for name, weight in weights.items() if weight.dim() > 1 and not any(t in name for t in tables)]
    assert cost.model.dense == sum(weight.numel() for weight in matrices)
    assert (cost.drafts_in_one_pass, bool(cost.serial_head)) == (is_block, variant == "dspark")


def test_a_gguf_file_holds_its_own_config(tmp_path):
    config, weights = random_drafter("other-taps")
    layouts.gguf_file(tmp_path / "a", config, weights)
    expected = configured_cost(save(tmp_path / "b", config, weights), described())
    assert configured_cost(tmp_path / "a", described()) == expected


def test_weights_outweigh_the_config_unless_they_are_remote(tmp_path, monkeypatch):
    config, weights = random_drafter()
    save(tmp_path, config | {"num_hidden_layers": 2}, weights)
    assert configured_cost(tmp_path, described()).model.layers == 1
    source, _ = sizes.open_source(tmp_path)
    monkeypatch.setattr(type(source), "on_disk", lambda *_: None)
    monkeypatch.setattr(type(source), "read", lambda *_: pytest.fail("weights were read"))
    assert configured_cost(tmp_path, described()).model.layers == 2


def test_the_targets_count_of_layers_is_not_the_drafters(tmp_path):
    config, _ = random_drafter()
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": targets.LAYERS}))
    assert configured_cost(tmp_path, described()).model.layers == 1


def test_public_configs(shared):
    paths = sorted((shared / "public-configs").glob("*.json"))
    assert len(paths) >= 19
    for path in paths:
        config = json.loads(path.read_text())
        flat = config | config.get("transformer_layer_config", {})
        width = flat["hidden_size"]
        target = replace(described(), hidden_size=flat.get("target_hidden_size") or width)
        model = configured_cost(path, target).model
        head_dim = flat.get("head_dim") or width // flat["num_attention_heads"]
        queries, keys = head_dim * flat["num_attention_heads"], head_dim * flat["num_key_value_heads"]
        fc_inputs, attention_inputs = (3, 2) if "eagle3" in path.name else (2, 1)
        columns = fc_inputs * width + attention_inputs * (queries + 2 * keys) + queries + 3 * flat["intermediate_size"]
        assert model.dense == width * columns, path.name
        assert model.head == width * flat.get("draft_vocab_size", flat["vocab_size"]), path.name


@pytest.mark.parametrize(
    ("config", "code", "words"),
    [
        (None, Code.BAD_FILE, "has no config.json"),
        ({}, Code.BAD_FILE, "does not state"),
        (targets.BASE, Code.UNSUPPORTED, "a whole model's"),
        (targets.BASE | {"medusa_num_heads": 4}, Code.UNSUPPORTED, "Medusa"),
        (targets.BASE | {"num_hidden_layers": 1, "hidden_size": "wide"}, Code.BAD_FILE, "hidden_size"),
        (targets.BASE | {"num_hidden_layers": 1, "hidden_size": 64}, Code.BAD_OPTION, "hidden states of size 64"),
    ],
)
def test_refusals(tmp_path, config, code, words):
    if config is not None:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EaglekitError, match=words) as refusal:
        configured_cost(tmp_path, described())
    assert (refusal.value.finding.code, bool(refusal.value.finding.fix)) == (code, True)
