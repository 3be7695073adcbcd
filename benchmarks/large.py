"""80 prompts of 256 new tokens at Llama-3.1-8B's or Qwen3-8B's dimensions, with generated weights and no network.

Generated weights are never accepted, so here, and only here, drafts survive at random, at a rate that gives an
acceptance length near 2.8 at k=3. On a GPU the target is run too; on a CPU its features are generated.

With --memory, it is instead the peak memory of a whole `validate` on a CPU, from 100 requests of 1,000 tokens in int8.

usage: python -m benchmarks.large [--device auto] [--family llama] [--memory]
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.generated import dimensions_of_8b, noise, target_tensors, write_eagle3
from benchmarks.timing import eaglekit, show
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.load import ModelLoader
from eaglekit.drafters.proposer import Proposer
from eaglekit.drafters.spec.target import Target, describe_target
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import from_array
from eaglekit.measure.metrics import Rounds, summarise
from eaglekit.measure.replay.batch import ReplayBatch, plan_replay_batches
from eaglekit.measure.replay.cache import observe_batch
from eaglekit.measure.replay.observation import Observation
from eaglekit.measure.tally import walk
from eaglekit.nn.device import Placement, choose_device, inference
from eaglekit.nn.linear import PackedLinear
from eaglekit.nn.sampling import Sampler
from eaglekit.options import Overrides
from eaglekit.prompts.conversation import Conversation
from eaglekit.sampling import Sampling
from eaglekit.target.encode.encoder import Encoder, Request
from eaglekit.target.load.build import load_config, load_model
from eaglekit.target.model import TargetModel
from eaglekit.target.session import Session
from eaglekit.trace.format import read_part, read_trace, write_part, write_trace
from eaglekit.trace.identity import Identity, Settings
from eaglekit.trace.records import Answer, Recording, Trace

PROMPTS, NEW_TOKENS, K, SURVIVAL = 80, 256, 3, 0.767
MOST_SECONDS, MOST_REPLAY_SECONDS = 10, 1  # the goals on an H100
MOST_GIGABYTES = 7  # a hosted runner's
SETTINGS = Settings(max_new_tokens=NEW_TOKENS, dtype="bfloat16")


class EndlessEncoder(Encoder):
    """No tokenizer, and no token that stops an answer."""

    def __init__(self) -> None:
        self.settings, self.stops, self.tokenizer = Settings(), frozenset(), None

    def answer(self, request: Request, output: Sequence[int], beyond: Sequence[int] = ()) -> Answer:
        return Answer(*request.key, "", 0, len(request.tokens), len(output))


def requests(vocabulary: int, count: int = PROMPTS) -> list[Request]:
    random = np.random.default_rng(0)
    lengths = sorted(np.clip(random.lognormal(4.5, 0.5, count), 40, 400).astype(int))  # about MT-Bench's
    return [
        Request(Conversation(i, "", (), (0,)), 0, tuple(random.integers(0, vocabulary, n).tolist()))
        for i, n in enumerate(lengths)
    ]


def imagined(target: Target, request: Request) -> Recording:
    answer = EndlessEncoder().answer(request, [0] * NEW_TOKENS)
    tokens = np.resize(np.array(request.tokens, np.int32), len(request.tokens) + NEW_TOKENS + K - 1)
    return Recording(answer, from_array(tokens), noise(3, len(request.tokens) + NEW_TOKENS - 2, target.hidden_size))


def generated_target(config: dict) -> Target:
    return describe_target("generated", Fields(config), lambda: target_tensors(config))


def loaded(target: Target, placement: Placement) -> TargetModel:
    config = load_config(target, Path(), trusted=False)
    return TargetModel(load_model(target, Path(), config=config, placement=placement, trusted=False), target, placement)


def record(model: TargetModel, asked: list[Request], new_tokens: int = NEW_TOKENS) -> tuple[list[Recording], float]:
    """The recordings, and the seconds that they took."""
    session = Session(model=model, encoder=EndlessEncoder(), batch_size=None, files=None)
    asked = [replace(each, sampler=Sampler(Sampling(max_new_tokens=new_tokens), each.key)) for each in asked]
    model.placement.wait()
    began = time.perf_counter()
    recordings = session.generator(model.target.default_aux_layers, K, new_tokens).generate(asked, lambda _: None)
    return recordings, time.perf_counter() - began


def peak(placement: Placement) -> float:
    """The best rate of one large multiplication, in operations a second."""
    square = torch.randn(4096, 4096, device=placement.device, dtype=placement.dtype)
    multiply, times = PackedLinear(square), []
    for _ in range(6):
        began = time.perf_counter()
        multiply(square)
        placement.wait()
        times.append(time.perf_counter() - began)
    return 2 * 4096**3 / min(times)


@inference()
def replayed(trace: Trace, model: Proposer, placement: Placement) -> tuple[float, float, float]:
    """Acceptance length, seconds, and the operations of the linear maps."""
    operations, rounds = [], []

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if isinstance(module, PackedLinear):
            operations.append(2 * inputs[0].numel() * output.shape[-1])

    def judge(logits: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(logits.max(-1).values, dtype=torch.float32) < SURVIVAL

    began = time.perf_counter()
    with torch.nn.modules.module.register_module_forward_hook(count):
        for chosen in plan_replay_batches(trace.recordings, placement):
            batch = ReplayBatch(chosen, trace.layer_ids, placement)
            state, keys = observe_batch(model, batch)
            runs = Observation(model=model, batch=batch, state=state, keys=keys).chain_runs(K, judge)
            rounds += [Rounds(recording.answer, walk(own, K)) for recording, own in batch.by_request(runs)]
    return summarise(rounds, K).acceptance_length, time.perf_counter() - began, sum(operations)


@dataclass(frozen=True)
class Figures:
    recording_seconds: float | None
    replay_seconds: float
    acceptance_length: float
    trace_bytes: int
    operations: float


def measure(config: dict, placement: Placement, *, prompts: int = PROMPTS, new_tokens: int = NEW_TOKENS) -> Figures:
    target, asked = generated_target(config), requests(config["vocab_size"], prompts)
    torch.manual_seed(0)
    if placement.on_cpu:
        recordings, recording_seconds = [imagined(target, request) for request in asked], None
    else:
        recordings, recording_seconds = record(loaded(target, placement), asked, new_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        path, draft = Path(scratch, "trace"), write_eagle3(Path(scratch, "draft"), config, embedding=False)
        identity = Identity("", "", ("",) * prompts, SETTINGS)
        made = Trace(
            identity=identity, layer_ids=target.default_aux_layers, max_k=K, target=target, recordings=tuple(recordings)
        )
        write_trace(path, made)
        trace = read_trace(path)
        trained, _ = open_drafter(draft, Overrides(), trace.target)
        model = ModelLoader(trace.target, placement).load(trained.drafter)
        length, seconds, operations = replayed(trace, model, placement)
        return Figures(recording_seconds, seconds, length, path.stat().st_size, operations)


def show_memory(config: dict, *, count: int = 100, prompt_tokens: int = 700, new_tokens: int = 300) -> None:
    """With the default options."""
    target, random, max_k = generated_target(config), np.random.default_rng(0), 5
    with tempfile.TemporaryDirectory() as scratch:
        path, draft = Path(scratch, "trace"), write_eagle3(Path(scratch, "draft"), config, embedding=False)
        recordings = []
        for index in range(count):
            answer = Answer(index, 0, "", 0, prompt_tokens, new_tokens)
            tokens = random.integers(0, target.vocab_size, prompt_tokens + new_tokens + max_k - 1, np.int32)
            hidden_states = noise(3, prompt_tokens + new_tokens - 2, target.hidden_size)
            write_part(
                part := Path(scratch, str(index)), [Recording(answer, from_array(tokens), hidden_states)], "int8"
            )
            recordings += read_part(part)
        identity = Identity("", "", ("",) * count, replace(SETTINGS, max_new_tokens=new_tokens))
        layer_ids = target.default_aux_layers
        write_trace(
            path, Trace(identity=identity, layer_ids=layer_ids, max_k=max_k, target=target, recordings=recordings)
        )
        # Generated weights are never accepted, which fails the run.
        run = eaglekit("validate", draft, "--trace", path, "--device", "cpu", "--format", "json", allowed=(0, 1))
        replayed_count = len(json.loads(run.output)["acceptance"]["requests"])
        detail = f"{replayed_count} requests in {run.seconds:.0f} s, from {path.stat().st_size / 1e9:.2f} GB"
        show("Replay of int8 features: peak GB", run.megabytes * 1.024e-3, at_most=MOST_GIGABYTES, detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--family", choices=("llama", "qwen3"), default="llama")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    if arguments.memory:
        show_memory(dimensions_of_8b(arguments.family))
        return
    device = choose_device(arguments.device)
    placement = Placement(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    figures, best = measure(dimensions_of_8b(arguments.family), placement), peak(placement)
    seconds, operations = figures.replay_seconds, figures.operations
    print(f"Trace: {figures.trace_bytes / 1e9:.2f} GB. Forced acceptance length: {figures.acceptance_length:.2f}.")
    print(
        f"Replay on {device} in {placement.dtype_name}: {seconds:.1f} s after loading, {operations / 1e12:.1f} TFLOP."
    )
    print(f"That is {operations / seconds / best:.0%} of this device's peak of {best / 1e9:.0f} GFLOP/s.")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB.")
    if figures.recording_seconds:
        show("Record and replay, after loading: s", figures.recording_seconds + seconds, at_most=MOST_SECONDS)
        show("From a trace, after loading: s", seconds, at_most=MOST_REPLAY_SECONDS)


if __name__ == "__main__":
    main()
