"""`pytest -m gpu`: the accelerator gives the CPU's counters. It needs no network and no test extra.

EAGLEKIT_TEST_DEVICE names another device than the first, or `cpu` to rehearse.
"""

import os
import warnings
from dataclasses import replace

import pytest
import torch

import eaglekit
from eaglekit import Tree
from eaglekit.nn.device import choose_device
from tests.support.measured_heads import tiny
from tests.support.quantize import METHODS, quantize
from tests.support.zoo import assert_is_what_transformers_computes, assert_mixed, counters, recorded, runtime, write_log

DEFAULT = choose_device("auto")
DEVICE = os.environ.get("EAGLEKIT_TEST_DEVICE") or (DEFAULT.type != "cpu" and str(DEFAULT))
KIND = DEVICE and torch.device(DEVICE).type
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not DEVICE, reason="needs CUDA or MPS")]


@pytest.mark.parametrize("decoding", [{}, {"tree": Tree(3, 3, 7)}, {"temperature": 0.8, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("llama", "eagle3"),
        ("llama", "eagle1"),
        ("llama", "mixed-windows"),
        ("gemma3", "eagle3"),
        ("gpt-oss", "eagle3"),
        ("llama4", "llama4"),
    ],
)
def test_float32_gives_the_cpus_counters(zoo, family, variant, decoding):
    pair, options = zoo.pair(family, variant), {"runtime": runtime(device=DEVICE, dtype="float32")}
    expected = counters(zoo.validate(pair, **decoding))
    assert counters(zoo.validate(pair, options=options, **decoding)) == expected
    assert counters(zoo.validate(pair, live=True, options=options, **decoding)) == expected


@pytest.mark.parametrize("family", ["hybrid", "qwen3", "qwen3-moe"])
def test_recording_in_batches_that_are_refilled(zoo, tmp_path, family):
    model, target = zoo.target(family)
    options = runtime(device=DEVICE, dtype="float32", batch_size=8)
    trace = recorded(target, tmp_path / "trace", eaglekit.Prompts(file=zoo.many, limit=40), runtime=options)
    assert_is_what_transformers_computes(trace, model, tolerance=2e-3)


@pytest.mark.parametrize("live", [False, True])
def test_the_default_dtype_agrees_statistically(zoo, pair, live):
    prompts = eaglekit.Prompts(file=zoo.many)
    low, high = zoo.validate(pair, prompts=prompts).acceptance.interval
    report = zoo.validate(pair, prompts=prompts, live=live, options={"runtime": runtime(device=DEVICE)})
    assert (report.passed, report.settings["device"]) == (True, KIND)
    assert_mixed(report.acceptance)
    assert low < report.acceptance.acceptance_length < high


@pytest.mark.parametrize("limit", ["1KB", "1GB"], ids=["streamed", "held"])
@pytest.mark.parametrize("method", METHODS)
def test_logged_answers_on_a_quantized_target(zoo, pair, tmp_path, method, limit):
    quantize(pair.target, tmp_path / "target", method)
    log = eaglekit.Prompts(file=write_log(tmp_path / "log.jsonl", zoo.trace()), answers="logged")
    quantized, limits = replace(pair, target=tmp_path / "target"), {DEVICE: limit}
    report = zoo.validate(
        quantized, prompts=log, options={"runtime": runtime(device=DEVICE, dtype="float32", max_memory=limits)}
    )
    expected = zoo.validate(quantized, prompts=log).acceptance
    assert report.acceptance.acceptance_length == pytest.approx(expected.acceptance_length, rel=0.02)


@pytest.mark.skipif(KIND != "cuda", reason="needs CUDA")
def test_the_host_waits_far_less_than_once_for_each_token(zoo, pair):
    def waits(tokens):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                zoo.validate(pair, max_new_tokens=tokens, options={"runtime": runtime(device=DEVICE)})
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    assert waits(320) - waits(64) < 128


@pytest.mark.parametrize("name", ["qwen3_5", "glm_three", "glm_moe_dsa", "gemma4", "deepseek_v4"])
def test_an_mtp_head_gives_the_cpus_counters(tmp_path, name):
    model, on_device = tiny(name, tmp_path), runtime(device=DEVICE, dtype="float32")
    for live in (False, True):
        assert counters(model.validate(runtime=on_device, live=live)) == counters(model.validate())
