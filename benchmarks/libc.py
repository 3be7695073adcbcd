"""What each call into the C library gains: the same work with it, and with it taken away.

usage: python -m benchmarks.libc [--prompts FILE | --log FILE] [--repeats 3]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from unittest import mock

from benchmarks.timing import EXAMPLE, TARGET, Run, median, timed
from eaglekit.io import libc
from eaglekit.io.atomic import staged

REPLACEMENTS = 1000
WITHOUT = {"nothing": "", "mallopt": "keep_freed_memory", "malloc_trim": "trim_heap"}


def first_run(function: str, flags: list[object]) -> Run:
    """With this function of `libc` doing nothing."""
    program = f"from eaglekit.io import libc; vars(libc)[{function!r}] = lambda: None\n"
    program += "from eaglekit.cli.main import main; main()"
    arguments = ["validate", "--target", TARGET, "--draft", EXAMPLE, "--device", "cpu", "--no-cache", *flags]
    return timed(sys.executable, "-c", program, *arguments)


def count_absences(file: Path, count: Synchronized) -> None:
    was_there = True
    while True:
        is_there = os.path.exists(file)
        if was_there and not is_there:
            count.value += 1
        was_there = is_there


def replace_folder(folder: Path) -> None:
    with staged(folder) as stage:
        stage.path.mkdir()
        (stage.path / "config.json").write_text("{}")
        stage.commit(["config.json"])


def absences() -> int:
    """How often another process finds an output gone while it is being replaced."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "out")
        replace_folder(folder)
        count = multiprocessing.Value("i", 0)
        reader = multiprocessing.Process(target=count_absences, args=(folder / "config.json", count))
        reader.start()
        for _ in range(REPLACEMENTS):
            replace_folder(folder)
        reader.kill()
        reader.join()
        return count.get_obj().value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts")
    parser.add_argument("--log", help="reads logged answers, in place of generating them")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    with mock.patch.object(libc, "exchange", return_value=False):
        without = absences()
    print(f"Found absent in {REPLACEMENTS} replacements: {absences()} times with renameat2, {without} without")

    flags: list[object] = ["--batch-size", 20]
    if arguments.prompts:
        flags += ["--prompts", arguments.prompts]
    if arguments.log:
        flags = ["--prompts", arguments.log, "--answers", "logged", "--dtype", "float32"]
    runs: dict[str, list[Run]] = {name: [] for name in WITHOUT}
    for _ in range(arguments.repeats):  # taking turns, since the machine's speed drifts
        for name, function in WITHOUT.items():
            runs[name].append(first_run(function, flags))
    usual = median(runs["nothing"])
    for name in WITHOUT:
        run = median(runs[name])
        time = f"{run.seconds:.1f} s ({run.seconds / usual.seconds:.2f})"
        memory = f"{run.megabytes:.0f} MB ({run.megabytes / usual.megabytes:.2f})"
        print(f"Without {name}: {time}, {memory}; all times: {[round(each.seconds, 1) for each in runs[name]]}")


if __name__ == "__main__":
    main()
