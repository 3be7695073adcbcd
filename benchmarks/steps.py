"""What recording asks of a GPU, counted on a simulated one: 80 prompts, through narrow models with the 8B ones' layers.

usage: python -m benchmarks.steps
"""

from unittest import mock

import torch

from benchmarks import large
from benchmarks.generated import dimensions_of_8b
from benchmarks.timing import show
from eaglekit.nn.device import Placement
from eaglekit.target.model import TargetModel
from tests.support.simulated_gpu import SimulatedGpus, simulated_gpus

GPU = Placement(torch.device("cuda", 0), torch.float32)
FEW_TOKENS, STEPS = 15, 16


def counted(family: str, new_tokens: int, prompts: int = 4) -> SimulatedGpus:
    target = large.generated_target(dimensions_of_8b(family, small=True))
    with simulated_gpus() as gpus:
        large.record(large.loaded(target, GPU), large.requests(target.vocab_size, prompts), new_tokens)
    return gpus


def in_a_step(family: str) -> tuple[float, float]:
    """Kernels, and waits of the host."""
    fewer, more = counted(family, FEW_TOKENS), counted(family, FEW_TOKENS + STEPS)
    return (more.kernels.total() - fewer.kernels.total()) / STEPS, (more.waits.total() - fewer.waits.total()) / STEPS


def main() -> None:
    for family in ("llama", "qwen3"):
        kernels, waits = in_a_step(family)
        with mock.patch.object(TargetModel, "_fuse"):
            unfused, _ = in_a_step(family)
        detail = f"{kernels:.0f} against {unfused:.0f}"
        show(f"{family}: kernels in a step, against unfused", kernels / unfused, at_most=0.67, detail=detail)
        show(f"{family}: waits in a step", waits, at_most=0.25)
    shapes = counted("llama", large.NEW_TOKENS, large.PROMPTS).attention_shapes
    show("Shapes of attention in a whole recording", len(shapes), at_most=25)


if __name__ == "__main__":
    main()
