"""Logged answers against a generated 4-bit target with Llama-3-8B's layers, in 4 GiB. It needs no network.

usage: python -m benchmarks.streaming [--method gptq|awq|compressed-tensors] [--requests 8] [--folder DIR]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.generated import llama_config, write_eagle3, write_quantized_target
from benchmarks.timing import show, timed

LIMIT = 4 << 30
PROMPT_TOKENS, ANSWER_TOKENS = 96, 128
# The command line, with the time counted that goes into reading and unpacking quantized weights.
PROGRAM = """
import atexit, sys, time
from eaglekit.target.load.deferred import InFile
compute, sums = InFile.compute, [0, 0.0]
def counted(self, device):
    began = time.perf_counter()
    weight = compute(self, device)
    if self.stored.parts:
        sums[:] = sums[0] + weight.numel(), sums[1] + time.perf_counter() - began
    return weight
InFile.compute = counted
atexit.register(lambda: print(*sums))
from eaglekit.cli.main import main
main()
"""


def write_log(path: Path, requests: int, vocabulary: int) -> None:
    random = np.random.default_rng(0)
    halves = {"prompt_token_ids": PROMPT_TOKENS, "token_ids": ANSWER_TOKENS}
    records = (
        {key: random.integers(0, vocabulary, size).tolist() for key, size in halves.items()} for _ in range(requests)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="gptq", choices=("gptq", "awq", "compressed-tensors"))
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--folder", type=Path, help="keeps the generated models for another run")
    arguments = parser.parse_args()
    config = llama_config(4096, 14336, 32)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        target, draft, log = folder / arguments.method, folder / "draft", Path(scratch, "log.jsonl")
        if not target.exists():
            write_quantized_target(target, config, arguments.method)
        if not draft.exists():
            write_eagle3(draft, config, embedding=False)
        write_log(log, arguments.requests, config["vocab_size"])
        words = ["validate", "--target", target, "--draft", draft, "--prompts", log, "--answers", "logged"]
        words += ["--device", "cpu", "--max-memory", "cpu=4GiB", "--no-cache"]
        run = timed(sys.executable, "-c", PROGRAM, *words, allowed=(2,))  # random tokens are not the target's answers
    assert f"{arguments.requests} request" in run.output, run.output
    weights, seconds = map(float, run.output.split()[-2:])
    detail = f"{arguments.requests * (PROMPT_TOKENS + ANSWER_TOKENS)} tokens in {run.seconds:.0f} s"
    show("Peak memory, of the limit", run.megabytes * 1024e3 / LIMIT, at_most=1, detail=detail)
    detail = f"{weights / 1e9:.2f}G weights in {seconds:.1f} s"
    show("Million weights read and unpacked a second", weights / seconds / 1e6, at_least=300, detail=detail)


if __name__ == "__main__":
    main()
