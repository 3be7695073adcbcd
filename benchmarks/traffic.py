"""Logged answers and recording through a server, beside real vLLM: float32, k=3, 128 new tokens, whole processes.

usage: python -m benchmarks.traffic --vllm-python VENV/bin/python --prompts mt_bench.jsonl [--repeats 3]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.timing import EXAMPLE, TARGET, eaglekit, median, show, vllm_counts
from tests.engines.real.engines import VLLM_CPU
from tests.engines.real.running import for_a_cpu, started

VALIDATE = ("validate", "--draft", EXAMPLE, "--device", "cpu", "--format", "json")


def counters(output: str) -> list[int]:
    acceptance = json.loads(output)["acceptance"]
    return [acceptance["drafts"], *acceptance["accepted_per_position"]]


def length(counted: list[int]) -> float:
    return 1 + sum(counted[1:]) / counted[0]


def through_a_server(prompts: Path, folder: Path) -> tuple[list[int], float]:
    """The server is started with the command that `record` prints."""
    record = ("record", "--target", TARGET, "--prompts", prompts, "--out", folder / "trace", "--format", "json")
    (refusal,) = json.loads(eaglekit(*record, "--server", "http://127.0.0.1:1", allowed=(2,)).output)["findings"]
    command = for_a_cpu(refusal["fix"].removeprefix("Start it with: "), folder / "saved")
    with started(VLLM_CPU, command, folder) as url:
        recording = eaglekit(*record, "--server", url)
    return counters(eaglekit(*VALIDATE, "--trace", folder / "trace").output), recording.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ[VLLM_CPU.variable] = arguments.vllm_python
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch), Path(scratch, "log.jsonl")
        logged = (*VALIDATE, "--target", TARGET, "--prompts", log, "--answers", "logged", "--dtype", "float32")
        theirs, ours = [], []
        for turn in range(arguments.repeats):  # taking turns, since the machine's speed drifts
            run, counts = vllm_counts(arguments.vllm_python, arguments.prompts, folder)
            log.write_text("".join(json.dumps(record) + "\n" for record in counts["log"]))
            theirs.append(run)
            ours.append(eaglekit(*logged, EAGLEKIT_CACHE=str(folder / f"cache-{turn}")))
        expected, found = [counts["drafts"], *counts["accepted_tokens_per_pos"]], counters(ours[0].output)
        vllm, held = median(theirs), median(ours)
        detail = f"{held.seconds:.1f} s against {vllm.seconds:.1f} s, {held.megabytes:.0f} MB"
        show("Logged: times faster than vLLM", vllm.seconds / held.seconds, at_least=4, detail=detail)
        difference = 100 * abs(length(found) / length(expected) - 1)
        show("Logged: % from vLLM's acceptance length", difference, at_most=0.5, detail=f"{found}, {expected}")

        streamed = eaglekit(*logged, "--no-cache", "--max-memory", "cpu=900MB")
        detail = f"{streamed.seconds:.1f} s, {streamed.megabytes:.0f} MB"
        show(
            "Streamed: counters that differ from held",
            _differing(counters(streamed.output), found),
            at_most=0,
            detail=detail,
        )
        served, seconds = through_a_server(arguments.prompts, folder)
        detail = f"{served}, recorded in {seconds:.0f} s"
        show("Through vLLM: counters that differ from its own", _differing(served, expected), at_most=0, detail=detail)


def _differing(first: list[int], second: list[int]) -> int:
    return sum(a != b for a, b in zip(first, second, strict=True))


if __name__ == "__main__":
    main()
