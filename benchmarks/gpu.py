"""Every GPU test and benchmark, as one Markdown table. It needs pytest, but no other extra and no network.

Each part has a process of its own, so one that fails or hangs costs only its own rows.

usage: python -m benchmarks.gpu [PART ...] [--device cuda] [--minutes 9] [--small]
"""

import argparse
import io
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

import eaglekit
from benchmarks import large
from benchmarks.generated import dimensions_of_8b
from benchmarks.timing import ROOT
from eaglekit.nn.device import Placement, choose_device, choose_dtype, release_memory
from eaglekit.target.model import TargetModel
from tests.support.zoo import Zoo, recorded, runtime, write_log

Row = tuple[str, str, str, bool]  # the case, what was measured, the goal, and whether it was met

METHODS = {"EAGLE": ("llama", "eagle1"), "EAGLE-3": ("llama", "eagle3"), "EAGLE, Llama 4": ("llama4", "llama4")}
METHODS |= {"EAGLE-3, MLA": ("llama", "mla"), "Mistral's EAGLE": ("llama", "mistral")}
METHODS |= {name: ("llama", name.lower()) for name in ("DFlash", "DSpark", "DFlash2")}
MOST_DIFFERENCE = 0.03  # the baseline gate's tolerance
FAMILIES = ("llama", "qwen3")
_MISSED = ", **missed**"
_GRACE_SECONDS = 10  # for a part that is interrupted to say how far it got


@dataclass(frozen=True)
class Setup:
    device: torch.device
    is_small: bool
    scratch: Path

    @property
    def placement(self) -> Placement:
        return Placement(self.device, choose_dtype("auto", self.device), may_spread=False)

    @property
    def trained(self) -> Path:
        """The parts share their drafters."""
        return self.scratch / "trained"

    @property
    def table(self) -> Path:
        return self.scratch / "table.md"

    @property
    def load(self) -> tuple[int, int]:
        """The prompts, and the new tokens of each."""
        return (4, 16) if self.is_small else (large.PROMPTS, large.NEW_TOKENS)

    def models(self) -> Iterator[tuple[str, dict]]:
        for family in FAMILIES:
            name = f"{family.title()}, narrowed" if self.is_small else f"{family.title()} at 8B dimensions"
            yield name, dimensions_of_8b(family, small=self.is_small)
            release_memory(self.device)


class _Outcomes:
    """A plugin for pytest."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1


def pytest_rows(setup: Setup) -> Iterator[Row]:
    """Without the project's options for pytest, which need xdist, and without any plugin."""
    os.environ.update(
        EAGLEKIT_TEST_DEVICE=str(setup.device), EAGLEKIT_TRAINED=str(setup.trained), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    outcomes = _Outcomes()
    with redirect_stdout(io.StringIO()) as printed:
        code = pytest.main(["-q", "--tb=short", "-o", "addopts=", str(ROOT / "tests/measure/test_gpu.py")], [outcomes])
    print(printed.getvalue() if code else "", end="", file=sys.stderr)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.counts.items())
    yield "The GPU tests", counts or "None ran", "All pass", code == pytest.ExitCode.OK and "passed" in counts


def _are_close(first: float, second: float) -> bool:
    return max(first, second) <= (1 + MOST_DIFFERENCE) * min(first, second)


def method_row(zoo: Zoo, method: str, device: str) -> Row:
    """In another dtype the target gives other answers, so the CPU is compared on the same logged ones."""
    pair, prompts = zoo.pair(*METHODS[method]), eaglekit.Prompts(file=zoo.many)
    log = zoo.root / f"{pair.target.name}-log.jsonl"
    if not log.exists():
        recorded(pair.target, log.with_suffix(".trace"), prompts)
        write_log(log, log.with_suffix(".trace"))
    on_device = {"runtime": runtime(device=device, dtype="bfloat16")}
    report = zoo.validate(pair, prompts=prompts, live=True, options=on_device)
    live, replay = report.acceptance.acceptance_length, report.live.replayed_acceptance_length
    logged, exact = (
        zoo.validate(
            pair, prompts=eaglekit.Prompts(file=log, answers="logged"), options=options
        ).acceptance.acceptance_length
        for options in (on_device, {})
    )
    return (
        f"{method}, tiny: acceptance length in bfloat16",
        f"Live {live:.3f}, replay {replay:.3f}; logged {logged:.3f}, and {exact:.3f} in float32 on the CPU",
        f"Within {MOST_DIFFERENCE:.0%}",
        _are_close(live, replay) and _are_close(logged, exact),
    )


def method_rows(setup: Setup) -> Iterator[Row]:
    torch.set_num_threads(1)  # tiny drafters train faster so
    zoo = Zoo(setup.scratch, setup.trained)
    for method in METHODS:
        try:
            yield method_row(zoo, method, str(setup.device))
        except Exception as error:
            yield failure_row(method, error)


def large_rows(name: str, figures: large.Figures) -> Iterator[Row]:
    """On a CPU the target is not run."""
    recording, replay = figures.recording_seconds, figures.replay_seconds
    cases = {"record and replay": (recording + replay, large.MOST_SECONDS)} if recording else {}
    for case, (seconds, most) in (cases | {"from a trace": (replay, large.MOST_REPLAY_SECONDS)}).items():
        yield f"{name}: {case}", f"{seconds:.2f} s after loading", f"{most} s", seconds <= most


def speed_rows(setup: Setup) -> Iterator[Row]:
    prompts, new_tokens = setup.load
    for name, config in setup.models():
        yield from large_rows(name, large.measure(config, setup.placement, prompts=prompts, new_tokens=new_tokens))


def _recording_seconds(config: dict, setup: Setup) -> float:
    """Of a second recording: the first loads the kernels."""
    prompts, new_tokens = setup.load
    release_memory(setup.device)
    model = large.loaded(large.generated_target(config), setup.placement)
    requests = large.requests(config["vocab_size"], prompts)
    large.record(model, requests, new_tokens)
    return large.record(model, requests, new_tokens)[1]


def fusion_row(name: str, config: dict, setup: Setup) -> Row:
    fused = _recording_seconds(config, setup)
    with mock.patch.object(TargetModel, "_fuse"):
        plain = _recording_seconds(config, setup)
    measured = f"{fused / plain:.2f} ({fused:.2f} s against {plain:.2f} s)"
    return f"{name}: recording with fused layers, against plain ones", measured, "Under 1", fused < plain


def fusion_rows(setup: Setup) -> Iterator[Row]:
    for name, config in setup.models():
        yield fusion_row(name, config, setup)


PARTS = {"speed": speed_rows, "fusion": fusion_rows, "tests": pytest_rows, "methods": method_rows}
_TURNS = (("speed",), ("fusion",), ("tests", "methods"))  # those that time nothing run side by side


def failure_row(case: str, error: Exception) -> Row:
    traceback.print_exception(error)
    said = str(error).partition("\n")[0].replace("|", "/")
    return case, f"{type(error).__name__}: {said:.200}", "Runs", False


def line(row: Row) -> str:
    case, measured, goal, is_met = row
    return f"| {case} | {measured} | {goal}{'' if is_met else _MISSED} |"


def _note(row: Row, setup: Setup) -> None:
    """At once on stderr, and for the table, which comes after every traceback."""
    print(line(row), file=sys.stderr, flush=True)
    with setup.table.open("a") as table:
        print(line(row), file=table)


def _run_part(name: str, setup: Setup) -> None:
    try:
        for row in PARTS[name](setup):
            _note(row, setup)
    except Exception as error:
        _note(failure_row(f"The part `{name}`", error), setup)


def run_side_by_side(names: Sequence[str], setup: Setup, seconds: float) -> None:
    """A fault in CUDA spoils its whole process, so each part gets a new one."""
    deadline = time.monotonic() + seconds
    processes = [multiprocessing.get_context("spawn").Process(target=_run_part, args=(name, setup)) for name in names]
    for process in processes:
        process.start()
    for name, process in zip(names, processes, strict=True):
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            os.kill(process.pid, signal.SIGINT)
            process.join(_GRACE_SECONDS)
            process.kill()
            _note((f"The part `{name}`", "Stopped for lack of time: run it alone", "Ends", False), setup)
        elif process.exitcode:
            _note((f"The part `{name}`", f"Its process ended with {process.exitcode}", "Runs", False), setup)


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=9, help="what is still running by then is stopped")
    parser.add_argument("--small", action="store_true", help="narrow models and few prompts, to rehearse on a CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}, not {', '.join(unknown)}.")
    try:
        device = choose_device(arguments.device)
    except eaglekit.EaglekitError as error:
        parser.error(str(error))
    if device.type == "cpu" and not arguments.small:
        parser.error("Give a GPU, or --small.")
    chosen = arguments.parts or PARTS
    turns = [names for turn in _TURNS if (names := [name for name in turn if name in chosen])]
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(device, arguments.small, Path(scratch))
        for done, names in enumerate(turns):
            seconds_left = 60 * arguments.minutes - (time.monotonic() - began)
            run_side_by_side(names, setup, seconds_left / (len(turns) - done))
        table = setup.table.read_text()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"On {name}, with torch {torch.__version__}, in {(time.monotonic() - began) / 60:.1f} minutes.\n")
    print(f"| Case | Measured | Goal |\n|---|---|---|\n{table}", end="")
    sys.exit(1 if _MISSED in table else 0)


if __name__ == "__main__":
    main()
