"""Conversion and start-up on a generated drafter for Llama-3-70B, against `cp` and torch's import.

usage: python -m benchmarks.convert [--repeats 7] [--only-copying]
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.generated import llama_config, write_eagle3
from benchmarks.timing import Run, eaglekit, median, show, timed


def clear(out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()


def copying(draft: Path, out: Path, target: Path, repeats: int) -> None:
    """By turns, after one turn that warms the input. `cp` alone ends before its bytes are on the
    disk, and a conversion does not."""
    copy = ("cp", "-r", "--reflink=never", draft, out)
    commands = {
        "convert": (sys.executable, "-m", "eaglekit", "convert", draft, out, "--target", target),
        "cp": copy,
        "(cp + sync)": ("sh", "-c", '"$@" && sync', "sh", *copy),
    }
    runs: dict[str, list[Run]] = {name: [] for name in commands}
    for _ in range(1 + repeats):
        for name, command in commands.items():
            clear(out)
            runs[name].append(timed(*command))
    ours = median(runs.pop("convert")[1:])
    for name, (_, *others) in runs.items():
        seconds, spread = median(others).seconds, sorted(run.seconds for run in others)
        detail = f"{ours.seconds:.2f} s against {seconds:.2f} s ({spread[0]:.2f} to {spread[-1]:.2f})"
        show(f"Rename only: time / {name}", ours.seconds / seconds, at_most=1.2, detail=detail)
    show("Rename only: MB", ours.megabytes, at_most=300)


def transforming(draft: Path, out: Path, target: Path) -> None:
    for flags, largest in (
        (("--kv-heads", 16), 2048 * 16384 * 2),
        (("--dtype", "float16"), 32000 * 8192 * 2),
        (("--engine", "llamacpp"), 8192 * 16384 * 2),
    ):
        clear(out)
        run = eaglekit("convert", draft, out, "--target", target, *flags)
        most = round(300 + 2 * largest / 1e6)
        show(f"{flags[0]} {flags[1]}: MB", run.megabytes, at_most=most, detail=f"{run.seconds:.1f} s")


def starting(draft: Path, target: Path) -> None:
    for arguments in (["--help"], ["inspect", draft], ["check", draft, "--target", target]):
        pairs = [(timed(sys.executable, "-c", "import torch"), eaglekit(*arguments)) for _ in range(5)]
        torch, ours = map(median, map(list, zip(*pairs, strict=True)))
        detail = f"{ours.seconds:.2f} s against {torch.seconds:.2f} s"
        show(f"{arguments[0]}: time / import torch", ours.seconds / torch.seconds, at_most=0.5, detail=detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only-copying", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), llama_config(8192, 28672, 80)
        draft, target = write_eagle3(folder / "draft", config, embedding=False), folder / "target.json"
        target.write_text(json.dumps(config))
        print(f"The drafter has {(draft / 'model.safetensors').stat().st_size / 1e9:.1f} GB.")
        copying(draft, folder / "out", target, arguments.repeats)
        if not arguments.only_copying:
            transforming(draft, folder / "out", target)
            starting(draft, target)


if __name__ == "__main__":
    main()
