"""Every GPU test and benchmark, as one Markdown table. It needs the test extra, and no network.

usage: python -m benchmarks.gpu [--device cuda]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import eaglekit
from benchmarks import large
from benchmarks.generated import dimensions_of_8b
from benchmarks.timing import ROOT
from eaglekit.nn.device import Placement, choose_device, release_memory
from tests.support.zoo import Zoo, runtime

Row = tuple[str, str, str, bool]  # the case, what was measured, the goal, and whether it was met

METHODS = {"EAGLE": ("llama", "eagle1"), "EAGLE-3": ("llama", "eagle3"), "EAGLE, Llama 4": ("llama4", "llama4")}
METHODS |= {"EAGLE-3, MLA": ("llama", "mla"), "Mistral's EAGLE": ("llama", "mistral")}
METHODS |= {name: ("llama", name.lower()) for name in ("DFlash", "DSpark", "DFlash2")}
MOST_DIFFERENCE = 0.03  # the baseline gate's tolerance
MOST_MINUTES = 10


def method_row(zoo: Zoo, method: str, device: str) -> Row:
    pair, prompts = zoo.pair(*METHODS[method]), eaglekit.Prompts(file=zoo.many)
    on_device = {"runtime": runtime(device=device, dtype="bfloat16")}
    live, replay, exact = (
        zoo.validate(pair, prompts=prompts, **options).acceptance.acceptance_length
        for options in ({"live": True, "options": on_device}, {"options": on_device}, {})
    )
    return (
        f"{method}, tiny: acceptance length in bfloat16",
        f"Live {live:.3f}, replay {replay:.3f}; {exact:.3f} in float32 on the CPU",
        f"Within {MOST_DIFFERENCE:.0%}",
        max(live, replay, exact) <= (1 + MOST_DIFFERENCE) * min(live, replay, exact),
    )


def large_rows(name: str, figures: large.Figures) -> Iterator[Row]:
    cases = {
        "record and replay": (figures.recording_seconds + figures.replay_seconds, large.MOST_SECONDS),
        "from a trace": (figures.replay_seconds, large.MOST_REPLAY_SECONDS),
    }
    for case, (seconds, most) in cases.items():
        yield f"{name}: {case}", f"{seconds:.2f} s after loading", f"{most} s", seconds <= most


def line(row: Row) -> str:
    case, measured, goal, is_met = row
    return f"| {case} | {measured} | {goal}{'' if is_met else ', **missed**'} |"


def all_rows(device: torch.device) -> Iterator[Row]:
    """The tests have a process of their own, and end before anything is timed."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(min(8, torch.get_num_threads()))]
    tests = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    print(tests.stdout if tests.returncode else "", end="", file=sys.stderr)
    yield "`pytest -m gpu`", tests.stdout.splitlines()[-1], "All pass", not tests.returncode
    for family in ("llama", "qwen3"):
        figures = large.measure(dimensions_of_8b(family), Placement(device, torch.bfloat16))
        yield from large_rows(f"{family.title()} at 8B dimensions", figures)
        release_memory(device)
    torch.set_num_threads(1)  # tiny drafters train faster so
    with tempfile.TemporaryDirectory() as scratch:
        zoo = Zoo(Path(scratch))
        yield from (method_row(zoo, method, str(device)) for method in METHODS)
    minutes = (time.perf_counter() - began) / 60
    yield "This command", f"{minutes:.1f} minutes", f"{MOST_MINUTES} minutes", minutes <= MOST_MINUTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    try:
        device = choose_device(parser.parse_args().device)
    except eaglekit.EaglekitError as error:
        parser.error(str(error))
    if device.type == "cpu":
        parser.error("Give a GPU.")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"On {name}, with torch {torch.__version__}.\n\n| Case | Measured | Goal |\n|---|---|---|")
    are_met = []
    for row in all_rows(device):
        print(line(row), flush=True)
        are_met.append(row[-1])
    sys.exit(0 if all(are_met) else 1)


if __name__ == "__main__":
    main()
