"""Run real vLLM on each case, and keep its outcomes in vllm.json.

usage: python -m tests.references.vllm VLLM_PYTHON
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.references import cases
from tests.support.paths import ROOT, SMOLLM2

STORED = Path(__file__).with_name("vllm.json")
PROMPTS, LIMIT, NEW_TOKENS = ROOT / "eaglekit" / "prompts" / "built_in.jsonl", 16, 64
RUNS = [(name, 3) for name in cases.NAMES] + [(name, k) for name in ("eagle3", "eagle1") for k in (1, 5)]
RUNS += [("dflash", k) for k in (2, 4, 7)]
UNINITIALISED = ("eagle3+lost-tensor", "eagle3+two-layers")  # their counters depend on what the memory held
COUNTERS = ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")


def stored_runs():
    """By case and k."""
    return {(run["case"], run["k"]): run for run in json.loads(STORED.read_text())}


def run_case(python, name, k):
    """Greedy and in float32. The outcome is `refused` if vLLM did not start, `crashed` or `ran`."""
    with tempfile.TemporaryDirectory() as scratch:
        draft, output = Path(scratch, "draft"), Path(scratch, "counts.json")
        cases.make(name, draft)
        method = next(kind for kind in ("eagle3", "eagle", "dflash") if name.startswith(kind))
        arguments = [SMOLLM2, draft, method, k, PROMPTS, LIMIT, NEW_TOKENS, "float32", output]
        script = ROOT / "tests" / "engines" / "real" / "vllm_counts.py"
        failed = subprocess.run([python, script, *map(str, arguments)], check=False).returncode
        if failed:
            return {"case": name, "k": k, "outcome": "crashed" if output.exists() else "refused"}
        counts = json.loads(output.read_text())
    return {"case": name, "k": k, "outcome": "ran"} | {key: counts[key] for key in ("version", *COUNTERS)}


if __name__ == "__main__":
    runs = [json.dumps(run_case(sys.argv[1], name, k)) for name, k in RUNS]
    STORED.write_text("[\n" + ",\n".join(runs) + "\n]\n")
