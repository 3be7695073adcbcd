"""eaglekit beside real vLLM, whole process to whole process, in float32 with k=3 and 128 new tokens.

usage: python -m benchmarks.validate --vllm-python VENV/bin/python --prompts mt_bench.jsonl [--repeats 3]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.timing import EXAMPLE, TARGET, eaglekit, median, show, vllm_counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", required=True)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-scaling", action="store_true", help="leave out the run on ten times the prompts")
    arguments = parser.parse_args()
    lines = arguments.prompts.read_text().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        common = ("validate", "--draft", EXAMPLE, "--device", "cpu", "--dtype", "float32", "--format", "json")
        cold = (*common, "--target", TARGET, "--prompts", arguments.prompts)
        theirs, first, counts = [], [], []
        for turn in range(arguments.repeats):  # taking turns, since the machine's speed drifts
            run, counted = vllm_counts(arguments.vllm_python, arguments.prompts, folder)
            theirs.append(run)
            counts.append(counted)
            first.append(eaglekit(*cold, EAGLEKIT_CACHE=str(folder / f"cache-{turn}")))
        vllm, ours = median(theirs), median(first)
        report = json.loads(ours.output)
        replay = median([eaglekit(*common, "--trace", report["trace"]["path"]) for _ in range(5)])
        live = json.loads(eaglekit(*cold, "--live").output)
        for name, acceptance in (("replay", report["acceptance"]), ("live", live["acceptance"])):
            print(f"{name}: {acceptance['drafts']} drafts, {acceptance['accepted_per_position']}")
        print(f"vLLM {counts[0]['version']}: {counts[0]['drafts']} drafts, {counts[0]['accepted_tokens_per_pos']}")
        for name, run, goal in (("First run", ours, 2.5), ("From a trace", replay, 25)):
            detail = f"{run.seconds:.1f} s against {vllm.seconds:.1f} s, {run.megabytes:.0f} MB"
            show(f"{name}: times faster than vLLM", vllm.seconds / run.seconds, at_least=goal, detail=detail)
        generating, seconds = sorted(c["seconds"] for c in counts)[len(counts) // 2], live["live"]["seconds"]
        show(
            "Live generation: times faster",
            generating / seconds,
            at_least=1.2,
            detail=f"{seconds:.1f} s against {generating:.1f} s",
        )
        if not arguments.skip_scaling:
            (folder / "tenfold.jsonl").write_text("\n".join(lines * 10))
            many = eaglekit(*common, "--target", TARGET, "--prompts", folder / "tenfold.jsonl", EAGLEKIT_CACHE=scratch)
            show("Ten times the prompts: time", many.seconds / ours.seconds, at_most=11, detail=f"{many.seconds:.0f} s")
            show(
                "Ten times the prompts: memory",
                many.megabytes / ours.megabytes,
                at_most=1.5,
                detail=f"{many.megabytes:.0f} MB",
            )


if __name__ == "__main__":
    main()
