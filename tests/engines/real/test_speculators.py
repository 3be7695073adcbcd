"""The real speculators package loads what we write, and we read what its converter writes."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code
from tests.engines.real.engines import PROGRAMS
from tests.engines.real.running import interpreter, ours
from tests.references.cases import DRAFTERS
from tests.support import blocks, drafters, oracle
from tests.support.paths import EXAMPLE
from tests.support.zoo import assert_close, codes, finding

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
CONVERT_DFLASH = """
import sys
from speculators.convert.dflash.converter import DFlashConverter
DFlashConverter().convert(*sys.argv[1:], validate=False)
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


@pytest.mark.parametrize(
    "variant",
    ["dflash", "dflash-biased", "dflash-anchor", "dspark", "dspark-late", "dspark-gated", "dspark-rnn", "dflash2"],
)
def test_block_logits_are_its_own(zoo, tmp_path, variant):
    """It is given what `convert` writes, and eaglekit the source."""
    (model, target), (config, weights) = zoo.target("llama"), blocks.random_drafter(variant)
    source = drafters.save(tmp_path / "source", config, weights)
    assert eaglekit.convert(source, tmp_path / "out", target, options=eaglekit.Conversion(layout="speculators")).passed

    recording = zoo.first_recording()
    answer, known = recording.answer, torch.from_numpy(recording.tokens.array()).long()
    tokens = torch.cat([known, torch.zeros(config["block_size"], dtype=torch.long)])[None]
    _, hidden = oracle.target_pass(model, tokens)
    inputs = {
        "tokens": tokens,
        "anchors": torch.arange(answer.prompt_tokens, answer.prompt_tokens + answer.output_tokens - 1),
        "features": torch.cat([hidden[layer + 1] for layer in config["dflash_config"]["target_layer_ids"]], -1),
        "final": hidden[-2],
    }
    save_file(inputs, tmp_path / "inputs")
    program = [interpreter("EAGLEKIT_SPECULATORS_PYTHON"), PROGRAMS / "speculators_logits.py"]
    subprocess.run([*program, tmp_path / "out", tmp_path / "inputs", tmp_path / "logits"], check=True)

    theirs = load_file(tmp_path / "logits")["logits"][:, -4:].transpose(0, 1)
    found = zoo.logits(source, k=4)[..., oracle.token_ids(weights, theirs.shape[-1])]
    is_scored = ~theirs.isnan()
    assert is_scored.sum(-1).min() >= 5
    assert_close(found[is_scored], theirs[is_scored])


def test_the_fault_of_its_dflash_converter_is_named_and_repaired(smollm2, tmp_path):
    source, theirs = DRAFTERS["dflash"], tmp_path / "theirs"
    subprocess.run(
        [interpreter("EAGLEKIT_SPECULATORS_PYTHON"), "-c", CONVERT_DFLASH, source, theirs, smollm2], check=True
    )
    report = eaglekit.check(theirs, smollm2, engines=["vllm"], source=source)
    assert codes(report) == {Code.ENGINE_OPTION, Code.SOURCE_DIFFERS}
    assert "causal" in finding(report, Code.SOURCE_DIFFERS).message
    assert ours(smollm2, theirs, k=4, engine="vllm") != ours(smollm2, source, k=4)

    assert eaglekit.convert(theirs, tmp_path / "out", smollm2).passed
    assert eaglekit.check(tmp_path / "out", smollm2, engines=["vllm"], source=source).passed
    assert ours(smollm2, tmp_path / "out", k=4, engine="vllm") == ours(smollm2, source, k=4)
