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
from eaglekit.api.static import open_drafter
from eaglekit.decode.counters import Answer, Rounds, summarise, walk
from eaglekit.decode.device import Place, choose_device
from eaglekit.decode.draft_model import DraftModel, Loader
from eaglekit.decode.generate import Generator
from eaglekit.decode.linear import Linear
from eaglekit.decode.replay import batches, chain_runs, split_runs
from eaglekit.decode.requests import Encoder, Request
from eaglekit.decode.settings import Identity, Settings
from eaglekit.decode.slots import Recorded
from eaglekit.decode.target_model import TargetModel
from eaglekit.decode.trace import Recording, Trace, read_trace, write_trace
from eaglekit.files.fields import Fields
from eaglekit.files.tensors import from_array
from eaglekit.prompts.conversation import Conversation
from eaglekit.recipe.options import Overrides
from eaglekit.target import Target, describe_target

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
    return Recording(answer, from_array(tokens), noise(3, len(request.tokens) + NEW_TOKENS - 2, target.width))


def generated(target: Target, place: Place) -> tuple[list[Recording], float]:
    import transformers

    with place.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**target.config.values), dtype=place.dtype
        )
    generator = Generator(TargetModel(model.eval(), target, place), EndlessEncoder(), target.default_taps, K)
    place.wait()
    began = time.perf_counter()
    return generator.generate(requests(target.vocabulary), lambda _: None), time.perf_counter() - began


def peak(place: Place) -> float:
    """The best rate of one large multiplication, in operations a second."""
    square = torch.randn(4096, 4096, device=place.device, dtype=place.dtype)
    multiply, times = Linear(square), []
    for _ in range(6):
        began = time.perf_counter()
        multiply(square)
        place.wait()
        times.append(time.perf_counter() - began)
    return 2 * 4096**3 / min(times)


@torch.inference_mode()
def replayed(trace: Trace, model: DraftModel) -> tuple[float, float, float]:
    """Acceptance length, seconds, and the operations of the linear maps."""
    operations, rounds = [], []

    def count(module: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        operations.append(2 * inputs[0].numel() * output.shape[-1])

    def judge(logits: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return torch.rand_like(logits.max(-1).values, dtype=torch.float32) < SURVIVAL

    began = time.perf_counter()
    with torch.nn.modules.module.register_module_forward_hook(count):
        for chosen in batches(trace.recordings, model.place):
            batch = Recorded(chosen, trace.boundaries, model.place)
            runs = split_runs(batch, chain_runs(model, batch, K, judge))
            rounds += [Rounds(recording.answer, walk(runs[recording.answer.key], K)) for recording in chosen]
    return summarise(rounds, K, K).acceptance_length, time.perf_counter() - began, sum(operations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--small", action="store_true", help="tiny dimensions with the target run, to try the script")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    place = Place(device, torch.float32 if device.type == "cpu" else torch.bfloat16)
    config = llama_config(128, 128, 8, 512) if arguments.small else llama_config(4096, 14336, 32)
    tables = {
        name: noise(config["vocab_size"], config["hidden_size"]) for name in ("embed_tokens.weight", "lm_head.weight")
    }
    target = describe_target("generated", Fields(config), lambda: tables)
    torch.manual_seed(0)
    if place.on_cpu and not arguments.small:
        recordings, generating = [imagined(target, request) for request in requests(target.vocabulary)], None
    else:
        recordings, generating = generated(target, place)
    with tempfile.TemporaryDirectory() as scratch:
        path, draft = Path(scratch, "trace"), write_eagle3(Path(scratch, "draft"), config, embedding=False)
        identity = Identity("", "", ("",) * PROMPTS, SETTINGS)
        write_trace(path, Trace(identity, target.default_taps, K, target, tuple(recordings), {}))
        trace = read_trace(path)
        model = DraftModel(open_drafter(draft, Overrides(), trace.target)[0].drafter, Loader(trace.target, place))
        best = peak(place)
        length, seconds, operations = replayed(trace, model)
        print(f"Trace: {path.stat().st_size / 1e9:.2f} GB. Forced acceptance length: {length:.2f}.")
    print(f"Replay on {device} in {place.dtype_name}: {seconds:.1f} s after loading, {operations / 1e12:.1f} TFLOP.")
    print(f"That is {operations / seconds / best:.0%} of this device's peak of {best / 1e9:.0f} GFLOP/s.")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB.")
    if generating and not place.on_cpu:
        show("Record and replay, after loading: s", generating + seconds, at_most=10)
        show("From a trace, after loading: s", seconds, at_most=1)


if __name__ == "__main__":
    main()
