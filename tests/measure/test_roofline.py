"""The model of the speed-up under load: its laws, its hardware, and its fit to published measurements."""

import subprocess
import sys
from dataclasses import astuple, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import speedup as benchmark
from benchmarks.speedup import TARGETS, draft_cost, experts, read_target, shape
from eaglekit import Code, EaglekitError
from eaglekit.drafters.spec.cost import NO_WEIGHTS, DraftCost, target_cost
from eaglekit.measure.gpus import GPUS, choose_hardware
from eaglekit.measure.roofline import (
    FITTED,
    Round,
    Server,
    Speedup,
    draft_step_share,
    most_requests,
    outside_fit,
    plain_rate,
    speedup,
)
from tests.support.paths import ROOT

SMOLLM2 = {"vocab_size": 49152, "head_dim": 64, "tie_word_embeddings": True}
SHAPES = TARGETS | {
    "135M": shape("llama", 30, 576, 1536, 9, 3, **SMOLLM2),
    "360M": shape("llama", 32, 960, 2560, 15, 5, **SMOLLM2),
    "1.7B": shape("llama", 24, 2048, 8192, 32, 32, **SMOLLM2),
    "70B": shape("llama", 80, 8192, 28672, 64, 8, vocab_size=128256),
    "1T": shape("qwen3_moe", 61, 7168, 18432, 64, 8, **experts(384, 8, 2048)),
}
COSTS = {name: target_cost(read_target(config)) for name, config in SHAPES.items()}
EAGLE3, DFLASH = draft_cost("Qwen3-8B", "eagle3"), draft_cost("Qwen3-8B", "dflash")
CHAIN = Round(steps=3, verified=4, length=2.5)


def served(name="Qwen3-8B", gpu=None, tensor_parallel=None, prompt=150, answer=500, **more):
    return Server(COSTS[name], choose_hardware(COSTS[name], gpu, tensor_parallel), prompt, answer, **more)


servers = st.builds(
    served,
    st.sampled_from(sorted(COSTS)),
    st.sampled_from(sorted(GPUS)),
    st.sampled_from([None, 1, 8]),
    st.integers(0, 100_000),
    st.integers(0, 30_000),
)
drafts = st.sampled_from([NO_WEIGHTS, EAGLE3, DFLASH, DraftCost(COSTS["1.7B"])])
chains = st.builds(lambda k, share: Round(k, k + 1, 1 + k * share), st.integers(1, 16), st.floats(0, 1))
loads = st.integers(1, 512)


@settings(max_examples=100)
@given(servers, drafts, chains, loads)
def test_laws(server, draft, round, load):
    found = speedup(server, draft, round, load)
    assert 0 < found.low < found.value <= found.high <= round.length
    assert found.value < speedup(server, draft, replace(round, length=round.length + 0.1), load).value
    assert found.value > speedup(server, draft, replace(round, verified=round.verified + 1), load).value
    assert found.value >= speedup(server, draft, replace(round, width=4), load).value
    assert found.value <= speedup(server, NO_WEIGHTS, round, load).value
    assert speedup(server, draft, replace(round, length=1), load).value < 1
    assert plain_rate(server, load) <= plain_rate(server, load + 1)


def test_no_drafts_cost_nothing():
    assert speedup(served(), EAGLE3, Round(0, 1, 1), 8) == Speedup(1, 1, 1)
    assert speedup(served(), NO_WEIGHTS, Round(5, 1, 1), 8).value == pytest.approx(1)


def test_a_dense_target_gains_less_under_load_and_then_loses():
    values = [speedup(served(), EAGLE3, Round(5, 6, 2.5), load).value for load in (1, 8, 64, 256)]
    assert values == sorted(values, reverse=True)
    assert values[0] > 1 > values[-1]


def test_time_spent_on_prompts_is_not_sped_up():
    assert speedup(served(prompt=30_000, answer=5), EAGLE3, CHAIN, 1).value == pytest.approx(1, abs=0.05)


def test_a_long_context_keeps_the_gain_under_load():
    short, long = (speedup(served(gpu="b300", answer=answer), EAGLE3, CHAIN, 128).value for answer in (200, 8000))
    assert long > 1.3 * short


def test_a_block_is_drafted_in_one_step():
    in_turn, biased = replace(DFLASH, drafts_in_one_pass=False), replace(DFLASH, serial_head=4e7)
    values = [speedup(served(), draft, Round(15, 16, 6), 1).value for draft in (in_turn, biased, DFLASH)]
    assert values[0] < values[1] < values[2]


def test_a_draft_steps_share():
    shares = [draft_step_share(served(), draft) for draft in (NO_WEIGHTS, EAGLE3, DraftCost(COSTS["Qwen3-8B"]))]
    assert shares == [0, pytest.approx(0.04, abs=0.01), 1]


def test_requests_that_the_cache_cannot_hold_wait():
    server = served("Llama-3.1-8B", prompt=7000, answer=1192)  # 1 GiB each, beside 15 GiB of weights in 72
    assert most_requests(server) == 57
    assert most_requests(replace(server, kv_bytes=1)) == 114
    assert speedup(server, EAGLE3, CHAIN, 512) == speedup(server, EAGLE3, CHAIN, 57)


def test_a_target_too_large_for_its_gpus_is_still_estimated():
    server = served("70B", tensor_parallel=1)
    assert most_requests(server) == 1
    assert speedup(server, EAGLE3, CHAIN, 256).value < speedup(server, EAGLE3, CHAIN, 1).value


def test_only_sizes_far_from_the_fit_are_outside_it():
    assert {name for name, cost in COSTS.items() if outside_fit(cost)} == {"135M", "360M"}
    assert "0.13B parameters" in outside_fit(COSTS["135M"])
    assert outside_fit(replace(COSTS["1T"], experts=1e13))


def test_the_default_is_the_fewest_h100s():
    chosen = [served(name).hardware for name in ("Qwen3-8B", "70B", "Qwen3-235B-A22B")]
    assert [(each.gpu, each.tensor_parallel) for each in chosen] == [("H100", 1), ("H100", 4), ("H100", 8)]


def test_gpus_are_known_by_many_spellings():
    spellings = {
        "H100 PCIe": "h100-pcie",
        "NVIDIA H100 80GB HBM3": "h100",
        "h100_sxm5": "h100",
        "NVIDIA A100-SXM4-40GB": "a100-40gb",
        "A100 80GB": "a100",
        "GeForce RTX 4090": "rtx4090",
    }
    own = {spelling: name for name, sheet in GPUS.items() for spelling in (name, sheet.title)}
    for spelling, name in (spellings | own).items():
        assert served(gpu=spelling).hardware.sheet == GPUS[name], spelling


@pytest.mark.parametrize(
    ("gpu", "count", "words"), [("tpu", 1, "h100, h100-pcie"), ("", 1, "h200"), ("h100", 0, "1 or")]
)
def test_bad_hardware_is_refused(gpu, count, words):
    with pytest.raises(EaglekitError, match=words) as refusal:
        served(gpu=gpu, tensor_parallel=count)
    assert refusal.value.finding.code is Code.BAD_OPTION


def test_it_needs_no_torch():
    imports = "import sys, eaglekit.measure.roofline, eaglekit.drafters.layouts.sizes"
    check = "sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", f"{imports}; {check}"], check=True, cwd=ROOT)


def test_the_benchmarks_targets_have_their_published_sizes():
    billions = [COSTS[name].parameters / 1e9 for name in TARGETS]
    assert billions == pytest.approx([4.0, 8.2, 8.0, 30.5, 235, 30, 27, 27], rel=0.01)


def test_the_constants_are_the_fit_and_hold_for_a_source_held_out(shared):
    rows = benchmark.read_rows(shared / "speedups" / "speedups.csv")
    assert astuple(benchmark.fit(rows)) == pytest.approx(astuple(FITTED), rel=0.01)
    outcomes = benchmark.held_out(rows)
    assert len(outcomes) >= 110
    assert benchmark.median_error(outcomes) <= 0.15
    assert benchmark.coverage(outcomes) >= 0.8
