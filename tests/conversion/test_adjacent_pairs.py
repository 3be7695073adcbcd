"""`adjacent_pairs` runs a drafter as it was trained, and `convert` puts its rows where the engines want them."""

import pytest
import torch
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code, Conversion, Overrides
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.layouts.names import without_prefixes
from eaglekit.measure.diagnosis.hypotheses import Hypotheses
from eaglekit.trace.format import read_trace
from tests.support import blocks, drafters
from tests.support.misreadings import as_adjacent_pairs
from tests.support.quantize import quantize
from tests.support.zoo import assert_close, codes

ADJACENT = Overrides(adjacent_pairs=True)


def converted(zoo, draft, overrides, **options):
    out = draft.parent / "out"
    report = eaglekit.convert(draft, out, zoo.target("llama")[1], overrides=overrides, options=Conversion(**options))
    assert report.passed, report.findings
    return out


@pytest.mark.parametrize(
    ("variant", "engine"),
    [
        ("eagle3", "vllm"),
        ("attention-bias", "vllm"),
        ("qk-norm", "vllm"),
        ("partial-rope", "vllm"),
        ("eagle1-two-layers", "vllm"),
        ("dflash-biased", "vllm"),
        ("dspark", "sglang"),
    ],
)
def test_the_rows_are_put_back(zoo, target, tmp_path, variant, engine):
    config, weights = (blocks if variant in blocks.VARIANTS else drafters).random_drafter(variant)
    expected = zoo.logits(drafters.save(tmp_path / "sound", config, weights))
    draft = drafters.save(tmp_path / "draft", config, weights | as_adjacent_pairs(config, weights))
    assert not torch.allclose(zoo.logits(draft), expected, atol=0.01)
    assert_close(zoo.logits(draft, overrides=ADJACENT), expected)
    assert Code.ENGINE_OPTION in codes(eaglekit.check(draft, target, engines=[engine], overrides=ADJACENT))

    out = converted(zoo, draft, ADJACENT, engines=(engine,))
    assert_close(zoo.logits(out, engine), expected)
    written = {without_prefixes(name): rows for name, rows in load_file(out / "model.safetensors").items()}
    assert all(torch.equal(written[name], weights[name]) for name in as_adjacent_pairs(config, weights))


def test_quantized_rows_are_put_back_in_a_plain_drafter(zoo, tmp_path):
    quantize(drafters.save(tmp_path / "plain", *drafters.random_drafter()), tmp_path / "draft", "gptq")
    out = converted(zoo, tmp_path / "draft", ADJACENT)
    assert "quantization_config" not in (out / "config.json").read_text()
    assert_close(zoo.logits(out, "vllm"), zoo.logits(tmp_path / "draft", overrides=ADJACENT))


@pytest.mark.parametrize("variant", ["mla", "llama4", "dflash-adjacent-pairs"])
def test_files_that_mean_adjacent_pairs_can_be_read_as_halves(zoo, tmp_path, variant):
    draft = drafters.save(tmp_path / "draft", *(blocks if "dflash" in variant else drafters).random_drafter(variant))
    halves = Overrides(adjacent_pairs=False)
    assert_close(zoo.logits(draft, overrides=ADJACENT), zoo.logits(draft))
    assert not torch.allclose(zoo.logits(draft, overrides=halves), zoo.logits(draft), atol=0.01)
    assert_close(zoo.logits(converted(zoo, draft, halves)), zoo.logits(draft, overrides=halves))


@pytest.mark.parametrize("variant", ["eagle3", "mla", "llama4"])
@pytest.mark.parametrize("given", [None, True, False])
def test_the_pairing_that_diagnose_tries_is_the_one_that_it_prints(zoo, tmp_path, variant, given):
    draft, target = drafters.save(tmp_path, *drafters.random_drafter(variant)), read_trace(zoo.trace()).target
    stated = Overrides(adjacent_pairs=given)
    hypotheses = Hypotheses(open_drafter(draft, stated, target)[0], target, stated, shortlist=())
    other = {"adjacent_pairs": not hypotheses.has_adjacent_pairs}
    tried, printed = hypotheses.drafter(other), open_drafter(draft, hypotheses.overrides(other), target)[0].drafter
    assert tried.options == printed.options
    assert all((tried.weights[name].array() == tensor.array()).all() for name, tensor in printed.weights.items())
