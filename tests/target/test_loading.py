"""Targets as they are published: quantized, with adapters, or in families that need more than a plain load."""

import base64
import json
import os
import shlex
import shutil
from dataclasses import replace

import peft
import pytest
import tiktoken
import torch
import transformers
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code, EaglekitError, Prompts
from eaglekit.drafters.spec.target import open_target
from eaglekit.nn.device import Placement, device_for, memory_limits
from eaglekit.target.encode.encoder import Request
from eaglekit.target.generate.prefill import prefill
from eaglekit.target.load import deferred
from tests.support import targets
from tests.support.layouts import edit_config, read_config
from tests.support.quantize import METHODS, quantize
from tests.support.sessions import session_of
from tests.support.zoo import (
    STREAMED,
    assert_is_what_transformers_computes,
    assert_live_equals_replay,
    codes,
    counters,
    recorded,
    runtime,
)


@pytest.fixture
def few(zoo):
    return Prompts(file=zoo.prompts, limit=2)


@pytest.mark.parametrize("family", [targets.as_parameter(family) for family in targets.LARGE_FAMILIES])
def test_families(zoo, few, tmp_path, family):
    model, target = zoo.target(family)
    assert_is_what_transformers_computes(recorded(target, tmp_path / "t", few), model)


def test_nemotron_h_as_transformers_saves_it(zoo):
    config = read_config(zoo.target("nemotron-h")[1])
    assert ("num_hidden_layers" in config, '{"__float__": "Infinity"}' in json.dumps(config)) == (False, True)
    assert open_target(zoo.target("nemotron-h")[1]).num_layers == targets.LAYERS


def test_gemma4_is_given_token_ids(zoo, few, tmp_path, monkeypatch):
    model, target = zoo.target("gemma4")
    look_up, given = type(model.model).get_per_layer_inputs, []
    monkeypatch.setattr(
        type(model.model),
        "get_per_layer_inputs",
        lambda self, ids, *rest: given.append(ids) or look_up(self, ids, *rest),
    )
    recorded(target, tmp_path / "t", few)
    assert given
    assert not any(ids is None for ids in given)


@pytest.mark.parametrize("family", ["deepseek", "gemma4", "llama"])
def test_a_batch_is_planned_by_what_the_cache_takes(zoo, family):
    model = session_of(zoo.target(family)[1]).model
    (cache,) = prefill(model, [Request(None, 0, (0, 7, 8))], layer_ids=(), room=1).caches.groups
    taken = sum(store.nbytes for pair in cache.layers.values() for store in pair) // cache.capacity
    assert taken == model.kv_slot_bytes
    if family == "deepseek":  # one latent and its rotated part, not a key and a value for each head
        assert taken == targets.LAYERS * (2 * 16 + 8) * 4


KIMI_PATTERN = (
    r"[\p{Han}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def test_kimi_needs_none_of_its_own_code(tmp_path):
    target = tmp_path / "kimi"
    model = targets.make_target("deepseek", target, vocab_size=528)
    (target / "tokenizer.json").unlink()
    pairs = [b"lW", b"ll", b"34", b"12", "a中".encode()[:2], b"'s", b"  "]  # several straddle a split
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + pairs)}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (target / "tiktoken.model").write_text("".join(lines))
    stated = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {"263": {"content": "[BOS]"}, "266": {"content": "<|im_end|>"}},
        "chat_template": "{{ messages[0].content }}<|im_end|>",
    }
    (target / "tokenizer_config.json").write_text(json.dumps(stated))
    edit_config(target, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    for name in ("configuration_deepseek.py", "tokenization_kimi.py"):
        (target / name).write_text("raise SystemExit('this was run')")
    text = "fullWidth's 12345  a中文 Hello"
    (tmp_path / "p.txt").write_text(text, encoding="utf-8")
    trace = recorded(target, tmp_path / "t", Prompts(file=tmp_path / "p.txt"))
    reference = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert trace.recordings[0].prompt_ids() == [*reference.encode(text), 266]
    assert_is_what_transformers_computes(trace, model)


def with_weights(folder, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return type(model).from_pretrained(None, config=model.config, state_dict={n: w.float() for n, w in weights.items()})


WEIGHTS_ONLY = [method for method in METHODS if method not in ("W8A8", "FP8_DYNAMIC")] + ["NVFP4A16"]


@pytest.mark.quick(6)
@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("method", WEIGHTS_ONLY)
def test_quantized_weights_are_unpacked_as_their_layer_runs(zoo, few, tmp_path, method, family):
    source = zoo.target(family)[1]
    model = with_weights(source, quantize(source, tmp_path / "target", method))
    decoding = eaglekit.Decoding(max_new_tokens=3, max_k=3)
    trace = recorded(tmp_path / "target", tmp_path / "t", few, runtime=STREAMED, decoding=decoding)
    assert_is_what_transformers_computes(trace, model)


def test_nvfp4_rounds_its_inputs_in_float32(pair, few, tmp_path):
    hidden_states = {}
    for method in ("NVFP4", "NVFP4A16"):
        quantize(pair.target, tmp_path / method, method)
        trace = recorded(tmp_path / method, tmp_path / "t", few, decoding=eaglekit.Decoding(max_new_tokens=1))
        hidden_states[method] = torch.from_numpy(trace.recordings[0].hidden_states.array()[0])
    assert 0.01 < (hidden_states["NVFP4"] - hidden_states["NVFP4A16"]).norm() / hidden_states["NVFP4A16"].norm() < 0.5


def test_a_limit_keeps_packed_weights_where_unpacked_ones_do_not_fit(pair, tmp_path, monkeypatch):
    quantize(pair.target, tmp_path / "target", "gptq", group=32)
    monkeypatch.setattr(Placement, "free_on", lambda *_: 250_000)
    model = session_of(tmp_path / "target").model
    unpacked = [layer.is_loaded for layer in model.layers]
    assert 0 < sum(unpacked) < targets.LAYERS
    assert sum(layer.bytes if layer.is_loaded else layer.packed_bytes for layer in model.layers) < 250_000
    monkeypatch.setattr(deferred, "read_torch", None)  # no file is read any more
    model.layers[-1].load()


def test_a_target_that_is_not_held_gives_the_same_counters(zoo, pair):
    prompts = Prompts(file=zoo.prompts, limit=3)
    report = zoo.validate(pair, prompts=prompts, live=True, options={"runtime": STREAMED})
    assert counters(report) == counters(zoo.validate(pair, prompts=prompts))


def test_gpt_oss_experts_in_mxfp4(zoo, few, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    target = shutil.copytree(zoo.target("gpt-oss")[1], tmp_path / "target")
    weights, stored = load_file(target / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in weights.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
            scales = stored[f"{name}_scales"] = torch.randint(120, 123, blocks.shape[:3]).byte()
            weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        else:
            stored[name] = weight
    (target / "model.safetensors").unlink()  # the tensors may still be mapped from it
    save_file(stored, target / "model.safetensors")
    edit_config(target, quantization_config={"quant_method": "mxfp4"})
    model = with_weights(zoo.target("gpt-oss")[1], weights)
    assert_is_what_transformers_computes(recorded(target, tmp_path / "t", few), model)


@pytest.mark.quick(1)
@pytest.mark.parametrize("options", [{}, {"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_type": "fp4"}], ids=str)
def test_bitsandbytes(pair, few, tmp_path, options):
    functional = pytest.importorskip("bitsandbytes.functional")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | options)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(pair.target, quantization_config=settings)
    theirs.save_pretrained(tmp_path / "target")
    targets.save_tokenizer(tmp_path / "target")
    weights = {
        name: functional.dequantize_4bit(weight.data, weight.quant_state) if hasattr(weight, "quant_state") else weight
        for name, weight in theirs.named_parameters()
    }
    trace = recorded(tmp_path / "target", tmp_path / "t", few)
    assert_is_what_transformers_computes(trace, with_weights(pair.target, weights))


def test_no_kernel_comes_from_the_hub(target, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    session_of(target)
    assert os.environ["USE_HUB_KERNELS"] == "NO"


@pytest.mark.parametrize(
    ("workers", "own", "limited", "used"),
    [(1, 0, (), [0, 1, 2, 3]), (2, 1, (), [1, 3]), (4, 2, (), [2]), (2, 0, (0, 1, 2), [0, 2]), (1, 0, (0,), [0])],
)
def test_workers_share_no_gpu(monkeypatch, workers, own, limited, used):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(Placement, "free_on", lambda *_: 1)
    limits = {torch.device("cuda", index): 1 for index in limited}
    assert [device.index for device in Placement(torch.device("cuda", own), torch.bfloat16, limits).free()] == used


def test_limits_on_some_gpus_leave_the_others_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    limits = {"2": "1GB", "cuda:3": "1GB", "cpu": "1GB"}
    assert [device_for(runtime(device=f"cuda:{index}", max_memory=limits)).index for index in range(4)] == [2, 3, 2, 3]
    with pytest.raises(EaglekitError, match="no device 'gpu'"):
        memory_limits({"gpu": "1GB"})


def test_layers_spread_over_devices(zoo, pair, monkeypatch):
    """`cpu:1` stands for a second GPU."""
    expected, devices = counters(zoo.validate(pair)), [torch.device("cpu"), torch.device("cpu", 1)]
    monkeypatch.setattr(Placement, "free", lambda _: dict.fromkeys(devices, 300_000))
    layers = session_of(pair.target).model.layers
    assert [devices.index(layer.device) for layer in layers] == [0] * 4 + [1] * 4
    assert all(layer.is_loaded for layer in layers)
    assert counters(zoo.validate(pair)) == expected


def adapter_of(base, folder, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 12, "target_modules": "all-linear", "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()


@pytest.mark.quick(2)
@pytest.mark.parametrize("placing", [runtime(), STREAMED], ids=["held", "streamed"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_is_a_target(pair, few, tmp_path, options, placing):
    merged = adapter_of(pair.target, tmp_path / "adapter", **options)
    decoding = eaglekit.Decoding(max_new_tokens=4)
    trace = recorded(tmp_path / "adapter", tmp_path / "t", few, runtime=placing, decoding=decoding)
    assert_is_what_transformers_computes(trace, merged)


def test_an_adapter_has_its_own_fingerprint_and_command(zoo, pair, few, tmp_path):
    adapter_of(pair.target, tmp_path / "adapter")
    adapted = replace(pair, target=tmp_path / "adapter")
    report = assert_live_equals_replay(zoo, adapted, prompts=few)
    assert report.fingerprints["target"] != zoo.validate(pair, prompts=few).fingerprints["target"]
    recorded(adapted.target, tmp_path / "t", few)
    (engine,) = eaglekit.validate(None, pair.draft, trace=tmp_path / "t", engine="vllm").engines
    words = shlex.split(engine.launch)
    assert (words[2], words[words.index("--max-lora-rank") + 1]) == (str(pair.target), "16")
    assert json.loads(words[words.index("--lora-modules") + 1])["path"] == str(adapted.target)
    assert Code.NO_ADAPTER in codes(eaglekit.check(pair.draft, adapted.target, engines=["sglang@0.5.18"]))
    uncovered = eaglekit.check(pair.draft, adapted.target, engines=["trtllm"])
    assert (uncovered.exit_code, codes(uncovered)) == (2, {Code.NOT_COVERED})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/absent"}, "The base model of"),
        ({"target_modules": ["q_proj"]}, "do not fit its config"),
        ({"r": 4}, "cannot apply the adapter"),
        ({"target_modules": "(.*.*)*x$"}, "regular expression"),
    ],
    ids=str,
)
def test_a_bad_adapter(pair, few, tmp_path, change, said):
    adapter_of(pair.target, tmp_path / "adapter")
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(EaglekitError, match=said):
        recorded(tmp_path / "adapter", tmp_path / "t", few)
