"""Every layout is recognised by its content and read as the drafter that was trained."""

import json

import numpy as np
import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, EaglekitError, Overrides
from tests.support import drafters, layouts
from tests.support.drafters import random_drafter, save
from tests.support.layouts import without
from tests.support.zoo import ENGINES, assert_close, codes

SAVED = [
    ("original", layouts.original, "eagle3"),
    ("original", layouts.original, "eagle1-qwen2"),
    ("vllm", layouts.sharded, "other-taps"),
    ("specforge", layouts.specforge, "other-taps"),
    ("specforge", layouts.specforge, "fc-norm"),
    ("specforge-checkpoint", layouts.specforge_checkpoint, "other-taps"),
    ("angelslim", layouts.angelslim, "other-taps"),
    ("modelopt", layouts.modelopt, "two-layers"),
    ("modelopt", layouts.modelopt, "other-taps"),
    ("speculators", layouts.speculators, "norm-before-residual"),
    ("speculators", layouts.speculators, "mixed-windows"),
    ("speculators", layouts.speculators, "other-taps"),
    ("speculators", layouts.speculators, "eagle1-fc-bias"),
    ("speculators", layouts.speculators, "hass-norms"),
    ("hass", save, "hass-norms"),
    ("llama4", save, "llama4"),
    ("gguf", layouts.gguf_file, "other-taps"),
    ("gguf", layouts.gguf_file, "norm-before-residual"),
]


@pytest.mark.parametrize(("name", "write", "variant"), SAVED, ids=lambda value: getattr(value, "__name__", value))
def test_each_layout_is_read_and_converted(zoo, target, tmp_path, name, write, variant):
    config, weights = random_drafter(variant)
    write(tmp_path / "a", config, weights)
    report, expected = eaglekit.inspect(tmp_path / "a"), zoo.oracle_logits(config, weights)
    assert (report.drafter.layout, report.passed) == (name, True)
    assert_close(zoo.logits(tmp_path / "a"), expected)
    converted = eaglekit.convert(tmp_path / "a", tmp_path / "b", target)
    assert converted.passed == (variant != "hass-norms")
    if converted.passed:
        assert_close(zoo.logits(tmp_path / "b", "vllm"), expected)


def test_the_old_wrapper(zoo, pair, tmp_path):
    config, weights = random_drafter("eagle1-fc-bias")
    head, expected = pair.model.lm_head.weight.detach(), zoo.oracle_logits(config, weights)
    layouts.wrapper(tmp_path / "whole", config, weights, head)
    assert eaglekit.convert(tmp_path / "whole", tmp_path / "out", pair.target).drafter.layout == "vllm-wrapper"
    assert_close(zoo.logits(tmp_path / "out", "vllm"), expected)

    ids = torch.tensor([9, 3, 40, 17])
    layouts.wrapper(tmp_path / "cut", config, weights | {"token_map": ids}, head)
    layouts.edit_config(tmp_path / "cut", truncated_vocab_size=4)
    assert_close(zoo.logits(tmp_path / "cut"), expected * torch.isin(torch.arange(64), ids))
    assert codes(eaglekit.convert(tmp_path / "cut", tmp_path / "no", pair.target)) == {Code.TABLE_REPLACED}
    assert eaglekit.convert(tmp_path / "cut", tmp_path / "yes", pair.target, overrides=Overrides(head="target")).passed


def test_a_quantized_gguf(zoo, tmp_path):
    config, weights = random_drafter()
    layouts.gguf_file(tmp_path / "a", config, weights, quantized=True)
    torch.testing.assert_close(
        zoo.logits(tmp_path / "a" / "drafter.gguf"), zoo.oracle_logits(config, weights), atol=0.1, rtol=0
    )


def test_specforges_norm_output_is_asked_about(zoo, tmp_path):
    config, weights = random_drafter("norm-output")
    layouts.specforge(tmp_path, config, weights)
    with pytest.raises(EaglekitError, match=r"SpecForge applies.*The engines always.*--from specforge"):
        eaglekit.inspect(tmp_path)
    assert_close(zoo.logits(tmp_path, overrides=Overrides(layout="vllm")), zoo.oracle_logits(config, weights))
    before = config | {"norm_output": False}
    assert_close(zoo.logits(tmp_path, overrides=Overrides(layout="specforge")), zoo.oracle_logits(before, weights))
    layouts.edit_config(tmp_path, norm_output=False)
    unnormed = zoo.oracle_logits(before, without(weights, "norm.weight"))
    assert_close(zoo.logits(tmp_path, overrides=Overrides(layout="specforge")), unnormed)


def test_a_training_checkpoint_takes_its_config_separately(cli, target, tmp_path):
    layouts.specforge_checkpoint(tmp_path / "step", *random_drafter())
    config = (tmp_path / "step" / "config.json").rename(tmp_path / "given.json")
    assert "--draft-config" in cli("inspect", tmp_path / "step").err
    assert cli("convert", tmp_path / "step", tmp_path / "out", "--target", target, "--draft-config", config).code == 0


def test_inspect_says_where_each_value_came_from(cli, tmp_path):
    config, weights = random_drafter()
    save(tmp_path, without(config, "rope_theta", "num_key_value_heads"), weights)
    result = cli("inspect", tmp_path, "--taps", "6,1,3", "--format", "json").json
    values = result["drafter"]["values"]
    assert values["taps"] == {"value": [1, 3, 6], "source": "the user"}
    assert values["rope"] == {"value": "base 10000", "source": "the format's default"}
    assert values["kv_heads"] == {"value": 2, "source": "tensor shapes"}
    assert values["heads"] == {"value": 4, "source": "config field num_attention_heads"}
    assert [(f["code"], f["severity"]) for f in result["findings"]] == [("EK107", "warning")]


@pytest.mark.parametrize(
    ("name", "fields", "tensor"),
    [
        ("DeepSeek MLA", {"kv_lora_rank": 512}, None),
        ("MTP", {}, "layers.0.eh_proj.weight"),
        ("Medusa", {"medusa_num_heads": 4}, None),
        ("parallel drafting", {}, "mask_hidden"),
        ("parallel drafting", {"eagle_config": {"parallel_draft_step": 3}}, None),
        ("DFlash", {"dflash_config": {}}, None),
        ("DSpark", {"speculators_model_type": "dspark"}, None),
    ],
)
def test_other_methods_are_refused_by_name(tmp_path, name, fields, tensor):
    config, weights = random_drafter()
    with pytest.raises(EaglekitError, match=name) as raised:
        eaglekit.inspect(save(tmp_path, config | fields, weights | ({tensor: torch.ones(2)} if tensor else {})))
    assert raised.value.finding.code is Code.UNSUPPORTED


def test_a_target_is_not_taken_for_a_drafter(target):
    with pytest.raises(EaglekitError, match="not an EAGLE drafter"):
        eaglekit.inspect(target)


@pytest.mark.parametrize("kept", ["t2d", "cache.pt", "d2t.npy"])
def test_a_missing_map_is_rebuilt(zoo, target, tmp_path, kept):
    config, weights = random_drafter()
    draft = save(tmp_path / "a", config, without(weights, "d2t", *(["t2d"] if kept != "t2d" else [])))
    if kept == "cache.pt":
        torch.save({"d2t": weights["d2t"], "t2d": weights["t2d"]}, draft / kept)
    elif kept == "d2t.npy":
        np.save(draft / kept, weights["d2t"].numpy())
    assert Code.MAP_MISSING in codes(eaglekit.check(draft, target))
    assert eaglekit.convert(draft, tmp_path / "b", target).passed
    assert_close(zoo.logits(tmp_path / "b", "vllm"), zoo.oracle_logits(config, weights))


# Layers, width, heads, kv heads, vocabulary and model type of the target that each public config names.
PUBLIC_TARGETS = {
    "qwen3-4b": (36, 2560, 32, 8, 151936, "qwen3"),
    "qwen3-vl-4b": (36, 2560, 32, 8, 151936, "qwen3_vl"),
    "llama3": (32, 4096, 32, 8, 128256, "llama"),
    "llama2-7b": (32, 4096, 32, 32, 32000, "llama"),
    "mixtral": (32, 4096, 32, 8, 32000, "mixtral"),
    "vicuna-33b": (60, 6656, 52, 52, 32000, "llama"),
    "gemma3-1b": (26, 1152, 4, 1, 262144, "gemma3_text"),
    "gpt-oss": (24, 2880, 64, 8, 201088, "gpt_oss"),
    "phi4": (40, 5120, 40, 10, 100352, "phi3"),
    "qwen2.5-7b": (28, 3584, 28, 4, 152064, "qwen2"),
    "qwen2.5-vl-32b": (64, 5120, 40, 8, 152064, "qwen2_5_vl"),
    "qwen3-235b": (94, 4096, 64, 4, 151936, "qwen3_moe"),
    "qwen3-30b": (48, 2048, 32, 4, 151936, "qwen3_moe"),
    "qwen3-8b": (36, 4096, 32, 8, 151936, "qwen3"),
    "qwq": (64, 5120, 40, 8, 152064, "qwen2"),
    "gemma4-31b": (60, 5376, 32, 16, 262144, "gemma4_text"),
}
# Everything else converts.
PUBLIC_REFUSALS = {
    "eagle1": {"trtllm": Code.ARCHITECTURE, "llamacpp": Code.ARCHITECTURE},
    "hass": {"trtllm": Code.ARCHITECTURE, "llamacpp": Code.ARCHITECTURE},
    "-vl-": {"vllm@0.11": Code.UNTAPPABLE, "trtllm": Code.ENGINE_ROPE, "llamacpp": Code.ENGINE_ROPE},
    "gemma3": dict.fromkeys(ENGINES[:3], Code.UNTAPPABLE),
    "gpt-oss": {"vllm@0.11": Code.ENGINE_TAPS},
    "phi4": {"vllm@0.11": Code.UNTAPPABLE},
    "235b": {"vllm@0.11": Code.UNTAPPABLE},
    "eagle3.1": {"vllm@0.11": Code.UNTAPPABLE, "llamacpp": Code.ENGINE_OPTION},
    "speculators-gemma4": {"vllm@0.11": Code.UNTAPPABLE, "sglang": Code.ENGINE_OPTION, "trtllm": Code.ENGINE_OPTION},
    "speculators-qwen3": {"sglang": Code.ENGINE_OPTION, "trtllm": Code.ENGINE_OPTION},
}


def test_public_configs(shared, tmp_path):
    paths = sorted((shared / "public-configs").glob("*.json"))
    assert len(paths) >= 19
    for path in paths:
        name, config = path.stem.lower(), json.loads(path.read_text())
        flat = {k: v for k, v in (config | config.get("transformer_layer_config", {})).items() if v is not None}
        flat.setdefault("head_dim", flat["hidden_size"] // flat["num_attention_heads"])
        eagle3 = "eagle3" in name
        shapes = drafters.shapes(flat, "eagle3" if eagle3 else "eagle", [] if eagle3 else ["fc"])
        shapes |= {"d2t": (flat["draft_vocab_size"],)} if eagle3 else {}
        midlayer = eagle3 and not name.startswith("speculators")
        draft = layouts.sparse(
            tmp_path / name, config, layouts.renamed(shapes, ("layers.0", "midlayer")) if midlayer else shapes
        )
        keys = (
            "num_hidden_layers",
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "vocab_size",
            "model_type",
        )
        described = dict(zip(keys, next(value for key, value in PUBLIC_TARGETS.items() if key in name), strict=True))
        (target := tmp_path / f"{name}.json").write_text(json.dumps(described | {"head_dim": flat["head_dim"]}))
        overrides = Overrides(layout="specforge" if "eagle3.1" in name else None)
        values = eaglekit.check(draft, target, overrides=overrides).drafter.values
        theta = flat.get("rope_theta") or flat.get("rope_parameters", {}).get("rope_theta", 10000)
        assert values["rope"].value.startswith(f"base {theta:.10g}"), name
        assert (values["kv_heads"].value, values["attention"].value) == (flat["num_key_value_heads"], "full"), name
        assert "gpt-oss" not in name or values["taps"].value == [2, 12, 22]
        refusals = next((value for key, value in PUBLIC_REFUSALS.items() if key in name), {})
        for engine in ENGINES:
            options = Conversion(engines=(engine,))
            found = codes(
                eaglekit.convert(draft, tmp_path / "out", target, options=options, overrides=overrides, dry_run=True)
            )
            assert refusals[engine] in found if engine in refusals else not found, (name, engine, found)
