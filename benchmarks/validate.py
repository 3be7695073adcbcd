"""eaglekit beside real vLLM, whole process to whole process, in float32 with k=3 and 128 new tokens.

usage: python -m benchmarks.validate --vllm-python VENV/bin/python --prompts mt_bench.jsonl [--repeats 3]
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.timing import EXAMPLE, TARGET, eaglekit, median, show, vllm_counts

COMMON = ("--draft", EXAMPLE, "--device", "cpu", "--dtype", "float32", "--format", "json")
GOALS = {"First run": 2.2, "A floor of 1.3, stopping early": 5, "From logged answers": 3.2, "From a trace": 25}


def counters(run) -> str:
    acceptance = json.loads(run.output)["acceptance"]
    return (
        f"{len(acceptance['requests'])} requests, {acceptance['drafts']} drafts, {acceptance['accepted_per_position']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-scaling", action="store_true", help="leave out the run on ten times the prompts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, log, trace = Path(scratch), Path(scratch, "log.jsonl"), Path(scratch, "trace")
        cold = (*COMMON, "--target", TARGET, "--prompts", arguments.prompts)
        _, counts = vllm_counts(arguments.vllm_python, arguments.prompts, folder)  # which warms its caches
        log.write_text("".join(json.dumps(record) + "\n" for record in counts["log"]))
        eaglekit("record", *cold, "--out", trace)
        flags = (
            cold,
            (*cold, "--min-acceptance-length", 1.3, "--stop-early"),
            (*COMMON, "--target", TARGET, "--prompts", log, "--answers", "logged"),
            (*COMMON, "--trace", trace),
        )
        theirs, generating, ours = [], [], defaultdict(list)
        for _ in range(arguments.repeats):  # taking turns, since the machine's speed drifts
            run, counts = vllm_counts(arguments.vllm_python, arguments.prompts, folder)
            theirs.append(run)
            generating.append(counts["seconds"])
            for name, words in zip(GOALS, flags, strict=True):
                ours[name].append(eaglekit("validate", *words, EAGLEKIT_CACHE=tempfile.mkdtemp(dir=folder)))
        vllm = median(theirs)
        print(f"vLLM {counts['version']}: {counts['drafts']} drafts, {counts['accepted_tokens_per_pos']}")
        for name, goal in GOALS.items():
            run = median(ours[name])
            detail = f"{run.seconds:.2f} s against {vllm.seconds:.1f} s, {run.megabytes:.0f} MB; {counters(run)}"
            show(f"{name}: times faster", vllm.seconds / run.seconds, at_least=goal, detail=detail)

        live = eaglekit("validate", *cold, "--live")
        seconds, engines = json.loads(live.output)["live"]["seconds"], sorted(generating)[len(generating) // 2]
        detail = f"{seconds:.1f} s against {engines:.1f} s; {counters(live)}"
        show("Live generation: times faster", engines / seconds, at_least=1.2, detail=detail)
        if not arguments.skip_scaling:
            tenfold, once = folder / "tenfold.jsonl", median(ours["First run"])
            tenfold.write_text("\n".join(arguments.prompts.read_text().splitlines() * 10))
            many = eaglekit("validate", *COMMON, "--target", TARGET, "--prompts", tenfold, EAGLEKIT_CACHE=scratch)
            show("Ten times the prompts: time", many.seconds / once.seconds, at_most=11, detail=f"{many.seconds:.0f} s")
            detail = f"{many.megabytes:.0f} MB"
            show("Ten times the prompts: memory", many.megabytes / once.megabytes, at_most=1.5, detail=detail)


if __name__ == "__main__":
    main()
