"""What the benchmarks share: whole processes, timed from outside."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = ROOT / "examples" / "smollm2-eagle3"


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float  # peak resident memory
    output: str


def timed(*words: object, allowed: tuple[int, ...] = (0,), **environment: str) -> Run:
    """Linux counts the parent's memory into a child's peak, so a caller that reads it must stay small itself."""
    began = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, words)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | environment,
    )
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in allowed:
        sys.exit(f"{words} exited with {process.returncode}:\n{output[-2000:]}")
    return Run(time.perf_counter() - began, usage.ru_maxrss / 1000, output)


def eaglekit(*arguments: object, allowed: tuple[int, ...] = (0,), **environment: str) -> Run:
    return timed(sys.executable, "-m", "eaglekit", *arguments, allowed=allowed, **environment)


def vllm_counts(python: str, prompts: Path, folder: Path) -> tuple[Run, dict]:
    """Real vLLM with the example drafter on all the prompts: float32, k=3, 128 new tokens."""
    script, count = ROOT / "tests/engines/real/vllm_counts.py", len(prompts.read_text().splitlines())
    run = timed(python, script, TARGET, EXAMPLE, "eagle3", 3, prompts, count, 128, "float32", folder / "counts.json")
    return run, json.loads((folder / "counts.json").read_text())


def median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def show(
    name: str, value: float, *, at_least: float | None = None, at_most: float | None = None, detail: str = ""
) -> None:
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    goal = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"{name:<46} {value:8.2f}  {goal}: {'met' if met else 'MISSED'}  {detail}", flush=True)
