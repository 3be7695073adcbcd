"""What a GPU would meet, found on the CPU: mixed devices, and the kernels, shapes and waits of a step."""

from dataclasses import replace

import pytest
import torch

import eaglekit
from benchmarks import gpu, large
from benchmarks.generated import dimensions_of_8b
from eaglekit import Prompts, Tree
from eaglekit.nn.device import Placement
from eaglekit.target.model import TargetModel
from tests.support.quantize import quantize
from tests.support.simulated_gpu import simulated_gpus
from tests.support.targets import LAYERS
from tests.support.zoo import counters, runtime, write_log, write_prompts

ON_GPU = {"runtime": runtime(device="cuda", dtype="float32")}
HALF_THE_LAYERS = 300_000  # bytes


def test_the_simulator_refuses_what_a_gpu_refuses():
    with simulated_gpus(2):
        first, second = torch.ones(2, device="cuda:0"), torch.ones(2).to("cuda:1")
        assert (first * torch.tensor(2.0)).device == first.device != second.device
        for mistake in (lambda: first + second, lambda: first + torch.ones(2), lambda: first[second.long()]):
            with pytest.raises(RuntimeError, match="cuda:0"):
                mistake()
        with pytest.raises(TypeError):
            first.numpy()


def test_the_simulator_counts_kernels_and_waits():
    with simulated_gpus() as gpus:
        values = torch.ones(4).pin_memory().to("cuda", non_blocking=True)
        values.view(2, 2).T.exp().add_(1)
        assert (gpus.kernels.total(), gpus.waits.total(), dict(gpus.uploaded)) == (3, 0, {"pinned": 16})
        values.tolist(), values[values > 0], values[[0, 1]], torch.tensor([1], device="cuda")
        assert gpus.waits.total() == 4


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("family", "variant", "decoding"),
    [
        ("llama", "eagle3", {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "sample_drafts": True}),
        ("llama", "mixed-windows", {"tree": Tree(3, 3, 7)}),
        ("gpt-oss", "eagle3", {}),
        ("llama4", "llama4", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [1, 2])
def test_no_operation_mixes_devices(zoo, family, variant, decoding, count):
    pair, decoding = zoo.pair(family, variant), decoding | {"max_new_tokens": 10}
    expected = [counters(zoo.validate(pair, live=live, **decoding)) for live in (False, True)]
    limits = {str(index): "1GB" if count == 1 else f"{HALF_THE_LAYERS}B" for index in range(count)}
    options = {"runtime": replace(ON_GPU["runtime"], max_memory=limits)}
    with simulated_gpus(count) as gpus:
        found = [counters(zoo.validate(pair, live=live, options=options, **decoding)) for live in (False, True)]
    assert found == expected
    assert len(gpus.used) == count


@pytest.mark.quick(2)
@pytest.mark.parametrize(("count", "free_bytes"), [(1, 1 << 30), (2, HALF_THE_LAYERS), (1, HALF_THE_LAYERS // 3)])
@pytest.mark.parametrize("answers", ["generated", "logged"])
def test_a_quantized_target_held_spread_or_streamed(zoo, pair, tmp_path, answers, count, free_bytes):
    quantize(pair.target, tmp_path / "target", "gptq")
    quantized = replace(pair, target=tmp_path / "target")
    prompts = Prompts(file=zoo.prompts, limit=2)
    if answers == "logged":
        prompts = Prompts(file=write_log(tmp_path / "log.jsonl", zoo.trace()), answers="logged", limit=2)
    expected = counters(zoo.validate(quantized, prompts=prompts, max_new_tokens=5))
    with simulated_gpus(count, free_bytes=free_bytes) as gpus:
        assert counters(zoo.validate(quantized, prompts=prompts, options=ON_GPU, max_new_tokens=5)) == expected
    assert len(gpus.used) == count


@pytest.fixture
def steps(monkeypatch):
    """Gives what 32 more steps of recording add to each count, on answers that never stop."""
    monkeypatch.setattr("eaglekit.target.encode.encoder.stop_tokens", lambda *_: frozenset())

    def added(run):
        counts = []
        for tokens in (15, 47):
            with simulated_gpus() as gpus:
                run(tokens)
            counts.append((gpus.kernels.total(), gpus.waits.total(), len(gpus.attention_shapes)))
        return [(later - earlier) / 32 for earlier, later in zip(*counts, strict=True)]

    return added


def recording(zoo, family, path):
    target, prompts = zoo.target(family)[1], Prompts(file=zoo.prompts)

    def run(tokens):
        decoding = eaglekit.Decoding(max_new_tokens=tokens, k=3, max_k=3)
        eaglekit.record(target, path / "trace", prompts=prompts, decoding=decoding, **ON_GPU)
        (path / "trace").unlink()

    return run


@pytest.mark.quick(1)
@pytest.mark.parametrize(("family", "most_for_a_layer"), [("llama", 21), ("qwen3", 24)])
def test_a_step_of_recording(zoo, steps, tmp_path, monkeypatch, family, most_for_a_layer):
    kernels, waits, shapes = steps(recording(zoo, family, tmp_path))
    assert kernels <= most_for_a_layer * LAYERS
    assert waits <= 0.25
    assert shapes == 0
    monkeypatch.setattr(TargetModel, "_fuse", lambda _: None)
    assert kernels < 2 / 3 * steps(recording(zoo, family, tmp_path))[0]


def test_a_hybrid_takes_one_pass_and_no_more_waits_for_a_whole_batch(zoo, steps, tmp_path, monkeypatch):
    kernels, waits, _ = steps(recording(zoo, "hybrid", tmp_path))
    assert kernels < 50 * LAYERS  # one request alone takes as many
    assert waits <= 1.25  # transformers looks at the padding in each pass


def test_a_round_of_live_decoding(zoo, pair, steps):
    _, waits, shapes = steps(lambda tokens: zoo.validate(pair, live=True, options=ON_GPU, max_new_tokens=tokens))
    assert waits <= 1
    assert shapes <= 0.25


def test_prompts_of_many_lengths_meet_few_shapes_and_never_cudnn(zoo, pair, tmp_path):
    lengths = range(3, 300, 7)
    prompts = Prompts(file=write_prompts(tmp_path / "p.jsonl", ({"prompt": "ab c"[n % 4] * n} for n in lengths)))
    with simulated_gpus() as gpus:
        zoo.validate(pair, prompts=prompts, options=ON_GPU)
    assert 0 < len(gpus.attention_shapes) < len(lengths) / 2
    assert gpus.attention_backends == {"flash", "mem_efficient", "math"}


def test_a_replay_sends_its_hidden_states_from_pinned_memory_and_seldom_waits(zoo, pair):
    trace = zoo.trace(many=True)
    expected = eaglekit.validate(None, pair.draft, trace=trace, runtime=runtime())
    with simulated_gpus() as gpus:
        report = eaglekit.validate(None, pair.draft, trace=trace, **ON_GPU)
    assert counters(report) == counters(expected)
    slots = sum(request.prompt_tokens + request.output_tokens - 2 for request in report.acceptance.requests)
    hidden_state_bytes = slots * 3 * pair.config["hidden_size"] * 4
    assert gpus.uploaded["pinned"] >= 0.95 * hidden_state_bytes > 10 * gpus.uploaded["pageable"]
    assert gpus.waits.total() < len(report.acceptance.requests)


@pytest.mark.parametrize(("has_bfloat16", "dtype"), [(True, "bfloat16"), (False, "float16")])
def test_a_card_that_only_emulates_bfloat16_gets_float16(zoo, pair, has_bfloat16, dtype):
    with simulated_gpus(has_bfloat16=has_bfloat16):
        report = zoo.validate(pair, options={"runtime": runtime(device="cuda")}, max_new_tokens=4)
    assert report.settings["dtype"] == dtype


@pytest.mark.slow
def test_the_benchmark_records_answers_of_the_length_that_it_states():
    target = large.generated_target(dimensions_of_8b("llama", small=True) | {"num_hidden_layers": 8})
    model = large.loaded(target, Placement(torch.device("cpu"), torch.float32))
    (recording,), _ = large.record(model, large.requests(target.vocab_size, 1))
    assert recording.answer.output_tokens == large.NEW_TOKENS


@pytest.mark.slow
def test_the_gpu_benchmark_runs(zoo):
    config = dimensions_of_8b("qwen3", small=True) | {"num_hidden_layers": 8}
    with simulated_gpus():
        figures = large.measure(config, Placement(torch.device("cuda", 0), torch.bfloat16), prompts=6, new_tokens=24)
        row = gpu.method_row(zoo, "EAGLE-3", "cuda")
    assert 2 < figures.acceptance_length < 3.5
    assert gpu.line(row).endswith("| Within 3% |")
    slow = replace(figures, recording_seconds=9.5, replay_seconds=0.9)
    assert ["missed" in gpu.line(each) for each in gpu.large_rows("8B", slow)] == [True, False]
