"""A streamed target and recording through a server, against real vLLM's counters: float32, k=3, 128 new tokens.

usage: python -m benchmarks.traffic --vllm-python VENV/bin/python --prompts mt_bench.jsonl
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.timing import EXAMPLE, TARGET, eaglekit, show, vllm_counts
from tests.engines.real.engines import VLLM_CPU
from tests.engines.real.running import for_a_cpu, started

VALIDATE = ("validate", "--draft", EXAMPLE, "--device", "cpu", "--format", "json")


def counters(output: str) -> list[int]:
    acceptance = json.loads(output)["acceptance"]
    return [acceptance["drafts"], *acceptance["accepted_per_position"]]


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
    arguments = parser.parse_args()
    os.environ[VLLM_CPU.variable] = arguments.vllm_python
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch), Path(scratch, "log.jsonl")
        logged = (*VALIDATE, "--target", TARGET, "--prompts", log, "--answers", "logged", "--dtype", "float32")
        _, counts = vllm_counts(arguments.vllm_python, arguments.prompts, folder)
        log.write_text("".join(json.dumps(record) + "\n" for record in counts["log"]))
        expected = [counts["drafts"], *counts["accepted_tokens_per_pos"]]

        streamed = eaglekit(*logged, "--no-cache", "--max-memory", "cpu=1200MB")
        detail = f"{streamed.seconds:.1f} s, {streamed.megabytes:.0f} MB"
        show(
            "Streamed: counters that differ from vLLM's",
            _differing(counters(streamed.output), expected),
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
