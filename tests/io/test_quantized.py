"""Quantized weights read as exactly the values that were packed."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme

from eaglekit import EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.torch import from_torch
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.quantization.folding import fold_quantized

OUTPUTS, INPUTS, GROUP = 32, 64, 16
FP4_VALUES = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def read(parts, config):
    tensors = {f"fc.{name}": from_torch(tensor.contiguous()) for name, tensor in parts.items()}
    folded = fold_quantized(tensors, read_quantization(Fields({"quantization_config": config}), None))
    assert list(folded) == ["fc.weight"]
    return torch.tensor(folded["fc.weight"].array())


def pack(values, bits):
    """The last axis into 32-bit words, the first value in the lowest bits."""
    fields = values.unflatten(-1, (-1, 32 // bits))
    return (fields << bits * torch.arange(32 // bits)).sum(-1).to(torch.int32)


@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "desc_act"])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptq(bits, version, shuffled):
    levels = 1 << bits
    values = torch.randint(levels, (OUTPUTS, INPUTS))
    zeros = torch.randint(levels, (INPUTS // GROUP, OUTPUTS))
    scales = torch.rand(zeros.shape).half()
    groups = (torch.randperm(INPUTS) if shuffled else torch.arange(INPUTS)) // GROUP

    stored_zeros = zeros if version == "gptq_v2" else (zeros - 1) % levels
    parts = {"qweight": pack(values, bits).T, "qzeros": pack(stored_zeros, bits), "scales": scales}
    if shuffled:
        parts["g_idx"] = groups.int()
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "checkpoint_format": version}
    assert torch.equal(read(parts, config), (values - zeros[groups].T) * scales[groups].T.float())


def test_three_bit_gptq_is_refused():
    parts = {"qweight": torch.zeros(6, 32).int(), "qzeros": torch.zeros(4, 3).int(), "scales": torch.ones(4, 32)}
    with pytest.raises(EaglekitError, match="3 bits"):
        read(parts, {"quant_method": "gptq", "bits": 3})


def nvfp4():
    """Values on FP4's grid, an FP8 scale for each group, and the two multiplied."""
    values = FP4_VALUES[torch.randint(len(FP4_VALUES), (OUTPUTS, INPUTS))]
    scales = (1 + 100 * torch.rand(OUTPUTS, INPUTS // GROUP)).to(torch.float8_e4m3fn)
    return values, scales, values * scales.float().repeat_interleave(GROUP, 1)


def test_modelopts_nvfp4_multiplies_by_its_second_scale():
    values, scales, scaled = nvfp4()
    parts = {"weight": pack_fp4_to_uint8(values), "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 64)}
    assert torch.equal(read(parts, {"quant_method": "modelopt", "quant_algo": "NVFP4"}), scaled / 64)


def test_compressed_tensors_nvfp4_divides_by_its_global_scale():
    _, scales, scaled = nvfp4()
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    scheme.format = "nvfp4-pack-quantized"
    plain = {"weight": scaled / 64, "weight_scale": scales.float(), "weight_global_scale": torch.tensor([64.0])}
    parts = BaseCompressor.get_value_from_registry(scheme.format).compress(plain, scheme)
    config = {
        "quant_method": "compressed-tensors",
        "format": scheme.format,
        "config_groups": {"group_0": scheme.model_dump(mode="json", exclude_none=True)},
    }
    assert parts["weight_packed"].shape == (OUTPUTS, INPUTS // 2)
    assert torch.equal(read(parts, config), scaled / 64)
