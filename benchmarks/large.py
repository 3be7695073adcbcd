"""80 prompts of 256 new tokens at Llama-3.1-8B's dimensions, with generated weights and no network.

Generated weights are never accepted, so here, and only here, drafts survive at random, at a rate that gives an
acceptance length near 2.8 at k=3. On a GPU the target is run too; on a CPU its features are generated.

usage: python -m benchmarks.large [--device auto] [--small]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.generated import llama_config, noise, write_eagle3
from benchmarks.timing import show
from eaglekit.files.fields import Fields
from eaglekit.files.tensors import from_array
from eaglekit.measure.counters import Rounds, summarise
from eaglekit.measure.replay import Observation
from eaglekit.measure.replay_batch import ReplayBatch, plan_replay_batches
from eaglekit.measure.replay_cache import observe_batch
from eaglekit.measure.tally import walk
from eaglekit.models.device import Placement, choose_device
from eaglekit.models.loading import ModelLoader
from eaglekit.models.packing import PackedLinear
from eaglekit.models.proposer import Proposer
from eaglekit.prompts.conversation import Conversation
from eaglekit.recipe.options import Overrides
from eaglekit.rules.drafter import open_drafter
from eaglekit.runner.answers import Answer, Recording
from eaglekit.runner.generate import Generator
from eaglekit.runner.requests import Encoder, Request
from eaglekit.runner.settings import Settings
from eaglekit.runner.target_model import TargetModel
from eaglekit.spec.target import Target, describe_target
from eaglekit.trace.format import Trace, read_trace, write_trace
from eaglekit.trace.identity import Identity

PROMPTS, NEW_TOKENS, K, SURVIVAL = 80, 256, 3, 0.767
SETTINGS = Settings(max_new_tokens=NEW_TOKENS, dtype="bfloat16")


class EndlessEncoder(Encoder):
    """No tokenizer, and no token that stops an answer."""

    def __init__(self) -> None:
        self.settings, self.stops = SETTINGS, frozenset()

    def answer(self, request: Request, output: list[int]) -> Answer:
        return Answer(*request.key, "", 0, len(request.tokens), len(output))


def requests(vocabulary: int) -> list[Request]:
    random = np.random.default_rng(0)
    lengths = sorted(np.clip(random.lognormal(4.5, 0.5, PROMPTS), 40, 400).astype(int))  # about MT-Bench's
    return [
        Request(Conversation(i, "", (), (0,)), 0, tuple(random.integers(0, vocabulary, n).tolist()))
        for i, n in enumerate(lengths)
    ]


def imagined(target: Target, request: Request) -> Recording:
    answer = EndlessEncoder().answer(request, [0] * NEW_TOKENS)
    tokens = np.resize(np.array(request.tokens, np.int32), len(request.tokens) + NEW_TOKENS + K - 1)
    return Recording(answer, from_array(tokens), noise(3, len(request.tokens) + NEW_TOKENS - 2, target.hidden_size))


def generated(target: Target, placement: Placement) -> tuple[list[Recording], float]:
    import transformers

    with placement.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**target.config.values), dtype=placement.dtype
        )
    runner = TargetModel(model.eval(), target, placement)
    generator = Generator(model=runner, encoder=EndlessEncoder(), boundaries=target.default_taps, lookahead=K)
    placement.wait()
    began = time.perf_counter()
    return generator.generate(requests(target.vocab_size), lambda _: None), time.perf_counter() - began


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


@torch.inference_mode()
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
            batch = ReplayBatch(chosen, trace.boundaries, placement)
            state, keys = observe_batch(model, batch)
            runs = Observation(model=model, batch=batch, state=state, keys=keys).chain_runs(K, judge)
            rounds += [Rounds(recording.answer, walk(own, K)) for recording, own in batch.by_request(runs)]
    return summarise(rounds, K).acceptance_length, time.perf_counter() - began, sum(operations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--small", action="store_true", help="tiny dimensions with the target run, to try the script")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    placement = Placement(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    config = llama_config(128, 128, 8, 512) if arguments.small else llama_config(4096, 14336, 32)
    tables = {
        name: noise(config["vocab_size"], config["hidden_size"]) for name in ("embed_tokens.weight", "lm_head.weight")
    }
    target = describe_target("generated", Fields(config), lambda: tables)
    torch.manual_seed(0)
    if placement.on_cpu and not arguments.small:
        recordings, generating = [imagined(target, request) for request in requests(target.vocab_size)], None
    else:
        recordings, generating = generated(target, placement)
    with tempfile.TemporaryDirectory() as scratch:
        path, draft = Path(scratch, "trace"), write_eagle3(Path(scratch, "draft"), config, embedding=False)
        identity = Identity("", "", ("",) * PROMPTS, SETTINGS)
        made = Trace(
            identity=identity, boundaries=target.default_taps, max_k=K, target=target, recordings=tuple(recordings)
        )
        write_trace(path, made)
        trace = read_trace(path)
        trained, _ = open_drafter(draft, Overrides(), trace.target)
        model = ModelLoader(trace.target, placement).load(trained.drafter)
        best = peak(placement)
        length, seconds, operations = replayed(trace, model, placement)
        print(f"Trace: {path.stat().st_size / 1e9:.2f} GB. Forced acceptance length: {length:.2f}.")
    print(
        f"Replay on {device} in {placement.dtype_name}: {seconds:.1f} s after loading, {operations / 1e12:.1f} TFLOP."
    )
    print(f"That is {operations / seconds / best:.0%} of this device's peak of {best / 1e9:.0f} GFLOP/s.")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB.")
    if generating and not placement.on_cpu:
        show("Record and replay, after loading: s", generating + seconds, at_most=10)
        show("From a trace, after loading: s", seconds, at_most=1)


if __name__ == "__main__":
    main()
