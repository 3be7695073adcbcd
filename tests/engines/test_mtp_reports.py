"""Heads as public reports describe them, with each model's real depth and names."""

import json

import pytest
import torch
from safetensors.torch import save_file

import eaglekit
from eaglekit import Code, Conversion, EaglekitError, Serving
from tests.support.zoo import FINE, LOSS, STOP, codes, finding

UNKNOWN = "unknown"
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
YARN = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0, "original_max_position_embeddings": 1024}


def within(home, *names):
    return [f"{home}.{name}" for each in names for name in each.split()]


MLP = "gate_proj up_proj down_proj"
ATTENTION = within("self_attn", "q_proj k_proj v_proj o_proj")
LATENT = within("self_attn", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj")
EXPERTS = within("mlp.experts.0", MLP)
JOINING = "eh_proj enorm hnorm"
QWEN = within("mtp", "fc norm pre_fc_norm_embedding pre_fc_norm_hidden", *within("layers.0", *ATTENTION, *EXPERTS))
V4 = within("mtp.0", "e_proj h_proj enorm hnorm norm hc_head_fn attn.wq_a attn.wo_b ffn.experts.0.w1")
STEP = [
    name
    for layer in (45, 46, 47)
    for name in within(
        f"model.layers.{layer}",
        JOINING,
        *ATTENTION,
        *within("mlp", MLP),
        *within("transformer.shared_head", "norm output"),
    )
]


def save(folder, kind, depth, head, *, head_file="head.safetensors", is_indexed=True, **fields):
    """Of the model's own tensors there is only one, in its last layer."""
    folder.mkdir()
    model_type, architecture = kind
    text = {"num_hidden_layers": depth, "hidden_size": 8, "num_attention_heads": 1, "vocab_size": 16}
    text |= {"max_position_embeddings": 1024, "num_nextn_predict_layers": 1} | fields.pop("text", {})
    if architecture.endswith("Generation"):
        text = {"text_config": text | {"model_type": f"{model_type}_text"}}
    (folder / "config.json").write_text(
        json.dumps(text | fields | {"model_type": model_type, "architectures": [architecture]})
    )
    shards = {"body.safetensors": [f"model.layers.{depth - 1}.mlp.down_proj"], head_file: head}
    for file, names in shards.items():
        save_file({f"{name}.weight": torch.ones(8, 8) for name in names}, folder / file)
    where = {
        f"{name}.weight": file for file, names in shards.items() for name in names if is_indexed or file != head_file
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def qwen(folder, **fields):
    return save(folder, ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"), 60, QWEN, **fields)


def glm(folder, kind=("glm4_moe", "Glm4MoeForCausalLM"), home="model.layers.92", **options):
    return save(folder, kind, 92, within(home, JOINING, "shared_head.norm", *ATTENTION, *EXPERTS), **options)


def check(model, *engines, **options):
    return eaglekit.check(model, model, engines=engines, **options)


def verdicts(model, *engines, **options):
    return [each.verdict for each in check(model, *engines, **options).engines]


def converted(model, engine):
    """Gives the overlay's config."""
    out = model.with_name(f"for-{engine}")
    assert eaglekit.convert(model, None, model, options=Conversion(engines=(engine,), target_out=out)).passed
    assert verdicts(out, engine) == [FINE]
    return json.loads((out / "config.json").read_text())


def test_a_plain_head_that_quark_does_not_exclude(tmp_path):
    model = qwen(tmp_path / "model", quantization_config=QUARK | {"exclude": ["lm_head"]})
    assert verdicts(model, "vllm", "sglang") == [STOP, STOP]
    assert "mtp.layers.0.mlp.experts" in converted(model, "sglang")["quantization_config"]["exclude"]


def test_sglang_may_take_quarks_entry_for_the_experts_to_mean_the_whole_head(tmp_path):
    model = qwen(tmp_path / "model", quantization_config=QUARK | {"exclude": ["mtp.layers.0.mlp.experts"]})
    assert verdicts(model, "vllm", "sglang") == [STOP, UNKNOWN]


def test_glm_5_3_under_nvfp4(tmp_path):
    head = within("model.language_model.layers.45", JOINING, "shared_head.norm", *LATENT, *EXPERTS)
    kind = ("glm5_next", "Glm5NextForConditionalGeneration")
    model = save(tmp_path / "model", kind, 45, head, quantization_config=NVFP4 | {"ignore": ["lm_head"]})
    assert verdicts(model, "vllm", "sglang") == [STOP, FINE]
    assert "model.layers.45.mlp.experts" in converted(model, "vllm")["quantization_config"]["ignore"]


def test_a_head_that_the_index_does_not_name(tmp_path):
    listed = NVFP4 | {"ignore": ["model.layers.92*"]}
    model = glm(tmp_path / "model", head_file="mtp.safetensors", is_indexed=False, quantization_config=listed)
    assert verdicts(model, "vllm", "sglang@0.5.7", "sglang") == [LOSS, LOSS, FINE]
    assert "index does not name" in finding(check(model, "vllm"), Code.MTP_HEAD_MISSING).message
    converted(model, "vllm")
    assert (tmp_path / "for-vllm" / "mtp.safetensors").is_symlink()
    assert verdicts(glm(tmp_path / "other", is_indexed=False), "vllm", "sglang") == [STOP, LOSS]


@pytest.mark.parametrize("home", ["model.language_model.layers.92", "model.layers.94", "model.mtp.layers.0"])
def test_a_head_under_another_prefix(tmp_path, home):
    model = glm(tmp_path / "model", home=home)
    assert verdicts(model, "vllm", "sglang") == [STOP, LOSS]
    assert f"not under {home}.*" in finding(check(model, "vllm"), Code.MTP_HEAD_MISSING).message
    converted(model, "sglang")


def test_step_3_5_has_other_names_in_vllm(tmp_path):
    as_stored = [
        f"model.layers.{layer}.{part}*" for layer in (45, 46, 47) for part in ("self_attn", "mlp", "transformer")
    ]
    fields = {"text": {"num_nextn_predict_layers": 3}, "quantization_config": NVFP4 | {"ignore": as_stored}}
    model = save(tmp_path / "model", ("step3p5", "Step3p5ForCausalLM"), 45, STEP, **fields)
    assert verdicts(model, "vllm") == [STOP]
    needed = {"model.layers.45.mtp_block.self_attn.qkv_proj", "model.layers.47.shared_head.head"}
    assert needed <= set(converted(model, "vllm")["quantization_config"]["ignore"])


def test_a_head_that_was_never_released(tmp_path):
    report = check(save(tmp_path / "model", ("minimax_m2", "MiniMaxM2ForCausalLM"), 62, [], num_mtp_modules=3))
    assert {each.verdict for each in report.engines} == {STOP}
    assert {each.fix for each in report.findings if each.severity == "error"} == {"Use a separate drafter."}
    assert not any("uantiz" in each.message for each in report.findings)


def test_a_head_of_a_family_that_only_the_engine_knows_is_unknown(tmp_path):
    kind = ("longcat_flash", "LongcatFlashForCausalLM")
    assert verdicts(save(tmp_path / "model", kind, 28, ["model.mtp.layers.0.eh_proj"]), "vllm") == [UNKNOWN]


def test_deepseek_v4(tmp_path):
    kind = ("deepseek_v4", "DeepseekV4ForCausalLM")
    assert verdicts(save(tmp_path / "mtp", kind, 43, V4), "vllm@0.11", "vllm") == [STOP, FINE]
    dspark = save(tmp_path / "dspark", kind, 43, ["mtp.0.main_proj", "mtp.0.attn.wq_a", "mtp.2.markov_head.markov_w1"])
    with pytest.raises(EaglekitError, match="are a DSpark drafter"):
        check(dspark, "vllm")


def test_yarn_as_an_override(tmp_path):
    model, serving = qwen(tmp_path / "model"), Serving(hf_overrides={"text_config": {"rope_parameters": YARN}})
    report = check(model, "vllm@0.28", serving=serving)
    assert (report.passed, "nears 1024 tokens" in finding(report, Code.CONTEXT).message) == (True, True)
    assert json.dumps(YARN) in report.engines[0].launch
    assert [each.codes for each in check(model, "vllm", "sglang", serving=serving).engines] == [(), ()]


def test_overrides_that_are_not_judged(tmp_path):
    lite, yarn = ("glm4_moe_lite", "Glm4MoeLiteForCausalLM"), Serving(hf_overrides={"rope_parameters": YARN})
    assert verdicts(glm(tmp_path / "lite", lite), "vllm@0.34", "vllm", serving=yarn) == [UNKNOWN, FINE]
    model = glm(tmp_path / "model")
    assert verdicts(model, "vllm", serving=Serving(hf_overrides={"rms_norm_eps": 0.1})) == [UNKNOWN]
    assert verdicts(model, "vllm", serving=Serving(hf_overrides={"vocab_size": 16})) == [FINE]


def test_what_is_not_known_of_a_quantized_model(tmp_path):
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    for name, verdict in (("model.layers.3.mlp.experts", FINE), ("model.layers.92.mlp.experts", UNKNOWN)):
        model = glm(tmp_path / name, quantization_config=mixed | {"quantized_layers": {name: {}}})
        assert verdicts(model, "vllm") == [verdict]
    assert verdicts(glm(tmp_path / "bnb", quantization_config={"quant_method": "bitsandbytes"}), "vllm") == [UNKNOWN]
    head = [*QWEN, "mtp.layers.0.self_attn.novel_proj"]
    kind, listed = ("qwen3_next", "Qwen3NextForCausalLM"), NVFP4 | {"ignore": ["mtp*"]}
    report = check(save(tmp_path / "novel", kind, 48, head, quantization_config=listed), "vllm")
    assert (report.engines[0].verdict, codes(report)) == (UNKNOWN, {Code.NOT_COVERED})
