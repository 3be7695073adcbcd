"""Real traffic's sizes: prompts of 4,000 tokens against 1,000, and a log of 2,000 requests against 200.

The tokens are random. Growth is taken beyond a run on one short request, so that start-up hides nothing.

usage: python -m benchmarks.scaling
"""

import json
import random
import tempfile
from pathlib import Path

from benchmarks.timing import EXAMPLE, TARGET, Run, eaglekit, show

LONG_PROMPTS, NEW_TOKENS = 4, 32
# SmolLM2's multiplications for one token: by its layers' weights, and in attention for each token before it.
BY_WEIGHTS, BY_EARLIER_TOKEN = 106e6, 30 * 2 * 576
DRIFT = 1.15


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 40_000), k=count)


def work(length: int) -> float:
    return length * (BY_WEIGHTS + BY_EARLIER_TOKEN * length / 2)


def run(records: list[dict], *options: object) -> Run:
    """Random tokens are seldom accepted, and are no model's answers, so any verdict will do if all were measured."""
    with tempfile.TemporaryDirectory() as scratch:
        prompts = Path(scratch, "prompts.jsonl")
        prompts.write_text("".join(json.dumps(record) + "\n" for record in records))
        words = ("validate", "--target", TARGET, "--draft", EXAMPLE, "--device", "cpu", "--dtype", "float32")
        done = eaglekit(
            *words, "--prompts", prompts, "--format", "json", *options, allowed=(0, 1, 2), EAGLEKIT_CACHE=scratch
        )
    assert len(json.loads(done.output)["acceptance"]["requests"]) == len(records)
    return done


def long_prompts(count: int, length: int) -> Run:
    return run([{"prompt_token_ids": tokens(length)} for _ in range(count)], "--max-new-tokens", NEW_TOKENS)


def log(count: int) -> Run:
    lengths = [(random.randint(16, 64), random.randint(16, 64)) for _ in range(count)]
    records = [{"prompt_token_ids": tokens(prompt), "token_ids": tokens(answer)} for prompt, answer in lengths]
    return run(records, "--answers", "logged")


def compare(name: str, runs: tuple[Run, Run, Run], *, more_work: float, more_tokens: float) -> None:
    least, small, big = runs
    seconds = (big.seconds - least.seconds) / (small.seconds - least.seconds)
    detail = f"{least.seconds:.0f}, {small.seconds:.0f} and {big.seconds:.0f} s, for {more_work:.1f} times the work"
    show(f"{name}: time", seconds, at_most=round(DRIFT * more_work, 1), detail=detail)
    memory = (big.megabytes - least.megabytes) / (small.megabytes - least.megabytes)
    detail = f"{least.megabytes:.0f}, {small.megabytes:.0f} and {big.megabytes:.0f} MB"
    show(f"{name}: memory", memory, at_most=more_tokens, detail=detail)


def main() -> None:
    random.seed(0)
    runs = (long_prompts(1, 16), long_prompts(LONG_PROMPTS, 1000), long_prompts(LONG_PROMPTS, 4000))
    compare("Prompts of 4,000 tokens", runs, more_work=work(4000) / work(1000), more_tokens=4)
    compare("A log of 2,000 requests", (log(1), log(200), log(2000)), more_work=10, more_tokens=10)


if __name__ == "__main__":
    main()
