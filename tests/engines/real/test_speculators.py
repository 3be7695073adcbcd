"""The real speculators package loads what we write, and we read what its converter writes."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file

import eaglekit
from tests.engines.real.running import interpreter, ours
from tests.support.paths import EXAMPLE

pytestmark = pytest.mark.engine

LOAD = """
import sys, safetensors.torch, speculators
model = speculators.SpeculatorModel.from_pretrained(sys.argv[1])
assert model.config.eagle_aux_hidden_state_layer_ids == [2, 15, 27] and not model.config.norm_before_residual
assert model.config.transformer_layer_config.rope_parameters["rope_theta"] == 100000
safetensors.torch.save_file({name: value.clone() for name, value in model.state_dict().items()}, sys.argv[2])
"""
CONVERT = """
import sys
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
Eagle3Converter().convert(*sys.argv[1:], validate=False)
"""


def test_it_loads_our_output(smollm2, tmp_path):
    assert eaglekit.convert(
        EXAMPLE, tmp_path / "out", smollm2, options=eaglekit.Conversion(layout="speculators")
    ).passed
    subprocess.run(
        [interpreter("EAGLEKIT_SPECULATORS_PYTHON"), "-c", LOAD, tmp_path / "out", tmp_path / "loaded"], check=True
    )
    loaded = load_file(tmp_path / "loaded")
    for name, weight in load_file(EXAMPLE / "model.safetensors").items():
        assert torch.equal(loaded[name.replace("midlayer", "layers.0")].to(weight.dtype), weight), name
    assert all(value.isfinite().all() for value in loaded.values())


def test_we_read_its_output(smollm2, tmp_path):
    subprocess.run(
        [interpreter("EAGLEKIT_SPECULATORS_PYTHON"), "-c", CONVERT, EXAMPLE, tmp_path / "out", smollm2], check=True
    )
    assert eaglekit.inspect(tmp_path / "out").drafter.layout == "speculators"
    assert ours(smollm2, tmp_path / "out") == ours(smollm2, EXAMPLE)
