"""The share of a first run of SmolLM2-1.7B that its matrix multiplications would take at the machine's peak.

In float32, with k=3, on a CPU. Only what the result needs is counted:
a beginning that prompts share once, and neither attention nor the self-check.
The drafter is a generated one of the target's size. It is never accepted, so one step of it is counted.

usage: python -m benchmarks.peak --prompts mt_bench.jsonl [OPTIONS OF VALIDATE]
"""

import argparse
import json
import math
import tempfile
from pathlib import Path

import torch

from benchmarks.generated import llama_config, write_eagle3
from benchmarks.large import K, peak
from benchmarks.timing import eaglekit, show
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.spec.cost import target_cost
from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.nn.device import Placement
from eaglekit.nn.prefixes import SharedRow
from eaglekit.options import Overrides
from eaglekit.trace.format import read_trace
from eaglekit.trace.records import Trace

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FOR_EVERY_TOKEN = ("fc.weight", "k_proj.weight", "v_proj.weight")  # the drafter's; its others run only where it drafts


def write_drafter(folder: Path, target: Target) -> Path:
    config = llama_config(target.hidden_size, target.text.size("intermediate_size"), 1, target.vocab_size)
    return write_eagle3(folder, config | {"num_key_value_heads": target.kv_size // 128}, embedding=False)


def needed_operations(trace: Trace, target: Target, draft: Path) -> float:
    prompts = SharedRow()
    for tokens in sorted(recording.prompt_ids() for recording in trace.recordings):
        prompts.add(tokens)
    answered = sum(recording.answer.output_tokens for recording in trace.recordings)
    generated = answered + (K - 1) * len(trace.recordings)
    read = len(prompts.tokens) + generated - len(trace.recordings)

    cost = target_cost(target)
    products = read * cost.dense + generated * cost.head
    trained, _ = open_drafter(draft, Overrides(), target)
    for name, weight in trained.drafter.used_weights.items():
        if len(weight.shape) == 2:
            products += math.prod(weight.shape) * (read if name.endswith(FOR_EVERY_TOKEN) else answered)
    return 2 * products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    arguments, others = parser.parse_known_args()
    target, placement = open_target(TARGET), Placement(torch.device("cpu"), torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        draft = write_drafter(Path(scratch, "draft"), target)
        inputs = ("--draft", draft, "--target", TARGET, "--prompts", arguments.prompts, "-k", K, *others)
        options = ("--device", "cpu", "--dtype", "float32", "--format", "json")
        before = peak(placement)
        run = eaglekit("validate", *inputs, *options, allowed=(0, 1), EAGLEKIT_CACHE=scratch)  # 1: never accepted
        rate = max(before, peak(placement))
        operations = needed_operations(read_trace(Path(json.loads(run.output)["trace"]["path"])), target, draft)
    detail = (
        f"{operations / 1e12:.1f} TFLOP at {rate / 1e9:.0f} GFLOP/s, in {run.seconds:.0f} s and {run.megabytes:.0f} MB"
    )
    show(
        "First run: % in multiplications at the peak", 100 * operations / rate / run.seconds, at_least=80, detail=detail
    )


if __name__ == "__main__":
    main()
