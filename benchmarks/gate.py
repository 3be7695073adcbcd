"""The baseline gate's error rates, from real per-prompt counts on independently sampled traces.

usage: python -m benchmarks.gate [--prompts FILE] [--seeds 4] [--temperature 0.8]
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import eaglekit
from benchmarks.timing import EXAMPLE, TARGET, show
from eaglekit.measure.gates.baseline import Pairs, compare_pairs
from eaglekit.measure.metrics import by_conversation

PROMPTS, TRIALS, LOSS = 80, 5000, 0.05


def counts(draft: Path, traces: list[Path]) -> list[Pairs]:
    decoding = eaglekit.Decoding(max_k=3)
    reports = [eaglekit.validate(None, draft, trace=trace, decoding=decoding) for trace in traces]
    return [by_conversation(report.acceptance.requests) for report in reports]


def length(runs: list[Pairs]) -> float:
    pairs = [pair for run in runs for pair in run.values()]
    return 1 + sum(accepted for _, accepted in pairs) / sum(drafts for drafts, _ in pairs)


def perturbed(folder: Path, traces: list[Path], sound: float) -> list[Pairs]:
    """Counts of the example with noise on its matrices, its size found by bisection to cost 5%."""
    shutil.copyfile(EXAMPLE / "config.json", folder / "config.json")
    weights, low, high = load_file(EXAMPLE / "model.safetensors"), 0.0, 1.0
    for _ in range(8):
        size = (low + high) / 2
        torch.manual_seed(0)
        noisy = {
            n: w.float() + size * w.float().std() * torch.randn(w.shape) for n, w in weights.items() if w.dim() == 2
        }
        save_file(weights | noisy, folder / "model.safetensors")
        runs = counts(folder, traces)
        low, high = (size, high) if length(runs) > (1 - LOSS) * sound else (low, size)
    print(f"Noise of {size:.3f} deviations takes acceptance length from {sound:.3f} to {length(runs):.3f}.")
    return runs


def outcomes(before: list[Pairs], after: list[Pairs]) -> Counter[str]:
    """Each trial draws 80 prompts with replacement and, for each, its two sides from different traces."""
    draw, found = random.Random(0), Counter[str]()
    for _ in range(TRIALS):
        old, new = {}, {}
        for place, prompt in enumerate(draw.choices(list(before[0]), k=PROMPTS)):
            first, second = draw.sample(range(len(before)), 2) if len(before) > 1 else (0, 0)
            old[place], new[place] = before[first][prompt], after[second][prompt]
        found[compare_pairs(old, new, eaglekit.Gates.tolerance).outcome] += 1
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--temperature", type=float, default=0.8)
    arguments = parser.parse_args()
    prompts = eaglekit.Prompts(file=arguments.prompts, limit=PROMPTS)
    for temperature, seeds in ((arguments.temperature, arguments.seeds), (0, 1)):
        with tempfile.TemporaryDirectory() as scratch:
            traces = [Path(scratch, f"trace-{seed}") for seed in range(seeds)]
            for seed, trace in enumerate(traces):
                decoding = eaglekit.Decoding(temperature=temperature, seed=seed, max_k=3)
                eaglekit.record(TARGET, trace, drafts=[EXAMPLE], prompts=prompts, decoding=decoding)
            sound = counts(EXAMPLE, traces)
            same, worse = outcomes(sound, sound), outcomes(sound, perturbed(Path(scratch), traces, length(sound)))
        label = f"Temperature {temperature:g}"
        show(
            f"{label}: same drafter not passed, %",
            100 - 100 * same["passed"] / TRIALS,
            at_most=1,
            detail=str(dict(same)),
        )
        show(f"{label}: 5% loss failed, %", 100 * worse["failed"] / TRIALS, at_least=95, detail=str(dict(worse)))


if __name__ == "__main__":
    main()
