"""Each known format equals its own library's reading, and anything else is refused by name."""

import copy
import json
import re
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code, EaglekitError, Prompts
from eaglekit.io.fields import Fields
from eaglekit.io.formats.torch import from_torch
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.quantization.folding import fold_quantized, unfold_quantized
from eaglekit.io.quantization.settings import SETTINGS
from eaglekit.nn.linear import input_rounding
from tests.references.quantized import MODULE, load, probe
from tests.support.layouts import edit_config
from tests.support.quantize import quantize
from tests.support.zoo import assert_is_what_transformers_computes, recorded

CASES = load()
EVERY_CASE = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
FP8, NVFP4 = CASES["transformers fp8 by block"], CASES["nvidia-modelopt NVFP4_DEFAULT"]


def quantization_of(config, modelopt=None):
    return read_quantization(Fields({"quantization_config": config}), modelopt)


def folded(case, **changes):
    given = vars(case) | changes
    tensors = {name: from_torch(tensor) for name, tensor in given["tensors"].items()}
    return fold_quantized(tensors, quantization_of(given["config"], given["modelopt"]))


def weight_of(case, **changes):
    (weight,) = [tensor for tensor in folded(case, **changes).values() if tensor.parts]
    return torch.tensor(weight.array())


def assert_is_the_librarys(case, **changes):
    weight = weight_of(case, **changes)
    inputs = probe(weight.shape[-1])
    rounding = max(torch.finfo(getattr(torch, case.dtype)).eps, 1e-6)
    assert ((weight @ inputs - case.outputs).abs() <= rounding * (weight.abs() @ inputs.abs())).all()


def refusal(case, **changes):
    with pytest.raises(EaglekitError, match="eaglekit does not cover") as caught:
        weight_of(case, **changes)
    assert caught.value.finding.code == Code.UNSUPPORTED
    return str(caught.value)


@EVERY_CASE
def test_a_module_equals_its_librarys(case):
    assert_is_the_librarys(case)
    assert len(folded(case)) == 1
    assert unfold_quantized(folded(case)).keys() == case.tensors.keys()


def test_every_method_and_algorithm_has_a_reference():
    quantizations = [quantization_of(case.config, case.modelopt) for case in CASES.values()]
    assert {each.method for each in quantizations} == SETTINGS.keys()
    algorithms = {algorithm for each in quantizations for algorithm in each.stated("quant_algo")}
    other_names = {"fp8_block_scales", "w4a16_mxfp4"}  # for fp8_pb_wo and mxfp4
    assert algorithms | other_names == set(SETTINGS["modelopt"]["quant_algo"].split("|"))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.modelopt])
def test_either_of_modelopts_files_is_enough(name):
    assert_is_the_librarys(CASES[name], config={})
    assert_is_the_librarys(CASES[name], modelopt=None)


def objects(value):
    """A config and the objects in it, but for those that hold notes."""
    if isinstance(value, dict):
        yield value
        for key, item in value.items():
            if key not in ("producer", "meta", "observer_kwargs"):
                yield from objects(item)


@EVERY_CASE
def test_an_unknown_field_is_refused_wherever_it_is(case):
    files = {"config": copy.deepcopy(case.config), "modelopt": copy.deepcopy(case.modelopt)}
    for home in [home for file in files.values() for home in objects(file)]:
        home["zq_shuffle"] = {"zq_seed": 7}
        assert "zq_s" in refusal(case, **files)
        home["zq_shuffle"] = None
        assert_is_the_librarys(case, **files)
        del home["zq_shuffle"]


def with_group(case, **fields):
    return {"config_groups": {"group_0": case.config["config_groups"]["group_0"] | fields}}


W8A8 = CASES["compressed-tensors W8A8"]
GPTQ = CASES["gptqmodel gptq of 4 bits"]


def rotated(location):
    group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location, "inverse": False}]}
    return {"transform_config": {"config_groups": {"R": group}}}


@pytest.mark.parametrize(
    ("case", "fields", "named"),
    [
        (FP8, {"fmt": "e5m2"}, "fmt e5m2"),
        (FP8, {"scale_fmt": "ue5m3"}, "scale_fmt ue5m3"),
        (FP8, {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (FP8, {"weight_block_size": [16, 8]}, "weight_scale_inv F32 [2, 4]"),
        (FP8, {"quant_method": "mxfp8"}, "weight_scale_inv F32"),
        (NVFP4, {"quant_algo": "NVFP4_SVD"}, "quant_algo NVFP4_SVD"),
        (NVFP4, {"quantized_layers": {MODULE: {"quant_algo": "IQ2_XXS"}}}, "quant_algo IQ2_XXS"),
        (NVFP4, {"weight_scale_encoding": "csf"}, "weight_scale_encoding csf"),
        (NVFP4, {"kv_cache_quant_algo": "FP8_K_NVFP4_V"}, "kv_cache_quant_algo"),
        (NVFP4, {"quant_algo": "MXFP4"}, "weight_scale F8_E4M3"),
        (W8A8, rotated("input"), "location input"),
        (W8A8, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (W8A8, with_group(W8A8, output_activations={"num_bits": 8}), "output_activations"),
        (W8A8, with_group(W8A8, weights=None), "group_0.weights"),
        (W8A8, with_group(W8A8, weights={"strategy": "channel", "symmetric": False}), "weight I8"),
        (W8A8, with_group(W8A8, input_activations={"strategy": "tensor"}), "weight I8"),
        (W8A8, with_group(W8A8, input_activations={"dynamic": True, "group_size": 48}), "weight I8 [16, 64]"),
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ, {"rotation": "hadamard"}, "rotation hadamard"),
        (GPTQ, {"bits": 8}, "qweight I32"),
        (GPTQ, {"sym": True}, "qzeros"),
        (CASES["gptqmodel desc_act"], {"desc_act": False}, "g_idx"),
        (CASES["autoawq gemm"], {"version": "gemv"}, "version gemv"),
        (CASES["autoawq gemm"], {"backend": "llm-awq"}, "backend llm-awq"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_unknown_or_not_the_tensors_is_refused(case, fields, named):
    assert named in refusal(case, config=case.config | fields, modelopt=None)


NVFP4_EXPERTS = {"moe_quant_algo": "NVFP4", "group_size": 16}
BESIDE_FP8 = FP8.config | NVFP4_EXPERTS | {"quant_algo": "MIXED_PRECISION", "producer": {"name": "modelopt"}}
BESIDE_MXFP8 = CASES["vllm mxfp8"].config | NVFP4_EXPERTS | {"moe_quant_format": "nvfp4-pack-quantized"}
AS_PUBLISHED = {
    "Qwen3.5": (FP8, FP8.config | {"weight_per_tensor": False, "act_per_tensor": False}),
    "MiniMax-M2": (FP8, FP8.config | {"fmt": "float8_e4m3fn"}),
    "NVIDIA's DeepSeek-V4, attention": (FP8, BESIDE_FP8),
    "NVIDIA's DeepSeek-V4, experts": (NVFP4, BESIDE_FP8),
    "MiniMax-M3.1, attention": (CASES["vllm mxfp8"], BESIDE_MXFP8),
    "MiniMax-M3.1, experts": (CASES["compressed-tensors NVFP4"], BESIDE_MXFP8),
    "a folded rotation": (W8A8, W8A8.config | rotated("weight_input") | {"sparsity_config": {}, "version": "0.13"}),
    "dense sparsity": (W8A8, W8A8.config | {"sparsity_config": {"format": "dense", "global_sparsity": 0.5}}),
    "calibration": (GPTQ, GPTQ.config | {"damp_percent": 0.01, "true_sequential": True, "model_name_or_path": "a"}),
    "dynamic": (GPTQ, GPTQ.config | {"bits": 8, "group_size": 32, "dynamic": {".*": {"bits": 4, "group_size": 16}}}),
    "only format": (v2 := CASES["gptqmodel gptq_v2 of 4 bits"], v2.config | {"checkpoint_format": None}),
}


@pytest.mark.parametrize(("case", "config"), AS_PUBLISHED.values(), ids=AS_PUBLISHED)
def test_other_ways_to_state_the_same(case, config):
    assert_is_the_librarys(case, config=config, modelopt=None)


def test_a_module_takes_the_group_that_names_it():
    case = CASES["compressed-tensors W8A8"]
    rounded = case.config["config_groups"]["group_0"]
    unrounded = rounded | {"targets": ["re:.*down_proj"], "input_activations": None}
    config = case.config | {"config_groups": {"a": rounded, "b": unrounded}}
    (weight,) = folded(case).values()
    assert input_rounding(MODULE, weight, quantization_of(config)) is None
    assert input_rounding("up_proj", weight, quantization_of(config))


def bearing(case):
    """The names of the tensors that a weight is computed from."""
    return [name for name in case.tensors if not re.search("input_|weight_format|quant_state", name)]


@EVERY_CASE
def test_a_tensor_of_another_dtype_or_shape_is_refused(case):
    for name in bearing(case):
        tensor = case.tensors[name]
        changed = [torch.zeros(tensor.shape, dtype=dtype) for dtype in (torch.int16, torch.float8_e5m2)]
        if not name.endswith(".weight"):  # whose shape is for the model to judge
            changed.append(torch.zeros(len(torch.atleast_1d(tensor)) + 1, *tensor.shape[1:], dtype=tensor.dtype))
        for other in changed:
            assert name.rpartition(".")[2] in refusal(case, tensors=case.tensors | {name: other})


@EVERY_CASE
def test_exponents_are_never_taken_for_floats_nor_floats_for_exponents(case):
    allows_both = case.config.get("scale_fmt") == "ue8m0" and case.tensors[f"{MODULE}.weight"].is_floating_point()
    for name in [name for name in bearing(case) if "scale" in name and not allows_both]:
        tensor = case.tensors[name]
        is_exponent = tensor.dtype in (torch.uint8, torch.float8_e8m0fnu)
        refusal(
            case, tensors=case.tensors | {name: torch.ones(tensor.shape).to(torch.half if is_exponent else torch.uint8)}
        )


@EVERY_CASE
def test_a_missing_or_unknown_tensor_is_refused(case):
    (name,) = folded(case)
    stranger = name.replace(".weight", ".zq_offset") if name.endswith(".weight") else f"{name}_zq_offset"
    assert stranger in refusal(case, tensors=case.tensors | {stranger: torch.ones(1)})
    for needed in [name for name in bearing(case) if re.search("(?<!quant_)scale|zero|absmax|SCB", name)]:
        refusal(case, tensors={name: tensor for name, tensor in case.tensors.items() if name != needed})


def test_what_bitsandbytes_keeps_in_tensors_is_checked():
    tiled, table = CASES["bitsandbytes int8"], CASES["bitsandbytes nf4"]
    changed = {f"{MODULE}.weight_format": torch.tensor(2, dtype=torch.uint8)}
    assert "weight_format" in refusal(tiled, tensors=tiled.tensors | changed)
    name = f"{MODULE}.weight.quant_state.bitsandbytes__nf4"
    state = json.dumps(json.loads(bytes(table.tensors[name].tolist())) | {"zq": 1}).encode()
    assert "zq" in refusal(table, tensors=table.tensors | {name: torch.tensor(list(state), dtype=torch.uint8)})


def test_a_modules_own_scale_and_a_caches_stay_apart():
    names = ["mlp.router.scale", "norm.scale", "norm.weight", f"{MODULE}.bias", f"{MODULE}.k_scale"]
    tensors = FP8.tensors | {name: torch.ones(4) for name in names}
    assert folded(FP8, tensors=tensors).keys() == {*names, f"{MODULE}.weight"}
    assert_is_the_librarys(FP8, tensors=tensors)


@EVERY_CASE
def test_only_compressed_tensors_rounds_inputs(case):
    (weight,) = folded(case).values()
    rounding = input_rounding(MODULE, weight, quantization_of(case.config, case.modelopt))
    is_compressed = case.config["quant_method"] == "compressed-tensors"
    assert bool(rounding) == bool(is_compressed and case.config["config_groups"]["group_0"]["input_activations"])
    if rounding:
        inputs = 4 * probe(weight.shape[1]).T
        assert 0 < (rounding(inputs) - inputs).norm() < 0.2 * inputs.norm()


def exponents(scales):
    return (scales.log2() + 127).to(torch.uint8)


MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
# The config, the block, the scales' name and their stored form.
TARGETS = {
    "modelopt_mxfp8": (CASES["nvidia-modelopt MXFP8_DEFAULT"].config, (1, 32), "weight_scale", exponents),
    "modelopt_blocks": (
        MODELOPT | {"quant_algo": "FP8_PB_WO"},
        (16, 16),
        "weight_scale",
        lambda s: s[:, None, :, None],
    ),
    "fp8_named_scale": (
        {"quant_method": "fp8", "weight_block_size": [16, 16], "scale_fmt": "ue8m0"},
        (16, 16),
        "scale",
        lambda scales: scales.to(torch.float8_e8m0fnu),
    ),
    "stacked experts": ({"quant_method": "fp8", "weight_block_size": [16, 16]}, (16, 16), "scale_inv", torch.clone),
}


def in_fp8(zoo, folder, kind):
    """Writes a target with a power of two for each block. Gives the model that it stands for."""
    config, (rows, columns), part, store = TARGETS[kind]
    is_stacked = kind == "stacked experts"
    model, source = zoo.target("llama4" if is_stacked else "llama")
    model, tensors = copy.deepcopy(model), load_file(source / "model.safetensors")
    for name, weight in model.state_dict().items():
        if name.endswith("_proj" if is_stacked else "_proj.weight"):
            largest = weight.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).abs().amax((-1, -3))
            scales = torch.exp2(torch.log2(largest / 448).ceil())
            spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_{part}" if is_stacked else name.removesuffix("weight") + part] = store(scales).contiguous()
            weight.copy_(tensors[name].float() * spread)
    assert any(name.endswith(part) for name in tensors)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return model


@pytest.mark.parametrize("kind", TARGETS)
def test_a_targets_answers_are_those_of_its_floats(zoo, tmp_path, kind):
    model = in_fp8(zoo, tmp_path / "target", kind)
    trace = recorded(tmp_path / "target", tmp_path / "trace", Prompts(file=zoo.prompts, limit=6))
    assert_is_what_transformers_computes(trace, model)


@pytest.mark.parametrize(("fields", "named"), [({"zq": 1}, "zq 1"), ({"weight_block_size": [8, 8]}, "scale F8_E8M0")])
def test_only_what_unpacks_is_refused(zoo, pair, cli, tmp_path, fields, named):
    target = tmp_path / "target"
    in_fp8(zoo, target, "fp8_named_scale")
    edit_config(target, quantization_config=TARGETS["fp8_named_scale"][0] | fields)
    with pytest.raises(EaglekitError, match=f"does not cover.*{named}"):
        recorded(target, tmp_path / "trace", Prompts(file=zoo.prompts, limit=1))
    assert not (tmp_path / "trace").exists()
    for command in (["check"], ["convert", "--out", tmp_path / "out"]):
        result = cli(*command, pair.draft, "--target", target)
        assert result.code == 0, result.text


def test_a_dtype_of_safetensors_that_eaglekit_lacks_is_no_damage(pair, tmp_path):
    draft = shutil.copytree(pair.draft, tmp_path / "draft")
    header = json.dumps({"fc.weight": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]}}).encode()
    (draft / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(2))
    with pytest.raises(EaglekitError, match="weight has the dtype F4, which eaglekit does not cover"):
        eaglekit.check(draft, pair.target)


def test_a_drafter_with_scales_under_a_targets_name_is_converted_to_floats(pair, cli, tmp_path):
    draft = tmp_path / "draft"
    quantize(pair.draft, draft, "fp8")
    assert cli("convert", draft, "--target", pair.target, "--out", tmp_path / "kept", "--engine", "vllm").code == 0
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "kept/model.safetensors").items()}
    assert any(name.endswith("weight_scale_inv") for name in tensors)
    shutil.copyfile(tmp_path / "kept/config.json", draft / "config.json")
    renamed = {name.replace("weight_scale_inv", "scale"): tensor for name, tensor in tensors.items()}
    save_file(renamed, draft / "model.safetensors")
    assert cli("check", draft, "--target", pair.target, "--engine", "vllm").code == 1
    assert cli("convert", draft, "--target", pair.target, "--out", tmp_path / "out", "--engine", "vllm").code == 0
    assert not any("scale" in name for name in load_file(tmp_path / "out/model.safetensors"))
