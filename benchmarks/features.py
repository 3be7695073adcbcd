"""int8 features beside exact ones: their size, and each drafter's acceptance length on the same answers.

usage: python -m benchmarks.features --prompts mt_bench.jsonl [DRAFT ...]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import eaglekit
from benchmarks.timing import EXAMPLE, TARGET, show
from eaglekit.trace import int8
from eaglekit.trace.container import open_container
from eaglekit.trace.format import read_trace, write_trace

MOST_SIZE, MOST_CHANGE = 30, 0.3  # in percent
RUNTIME = eaglekit.Runtime(device="cpu", dtype="float32")


def feature_bytes(path: Path) -> int:
    return sum(tensor.nbytes for name, tensor in open_container(path).tensors.items() if name.startswith("features."))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafts", nargs="*", type=Path, default=[EXAMPLE])
    parser.add_argument("--prompts", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        exact, small = Path(scratch, "exact"), Path(scratch, "int8")
        prompts = eaglekit.Prompts(file=arguments.prompts)
        eaglekit.record(TARGET, exact, drafts=arguments.drafts, prompts=prompts, runtime=RUNTIME)
        trace = read_trace(exact)
        quantized = [replace(each, hidden_states=int8.quantized(each.hidden_states)) for each in trace.recordings]
        write_trace(small, replace(trace, recordings=quantized))

        unshared = sum(recording.hidden_states.nbytes for recording in trace.recordings)
        print(f"Sharing beginnings leaves {feature_bytes(exact) / unshared:.1%} of {unshared / 1e6:.0f} MB.")
        show("int8 features: % of float32's size", 100 * feature_bytes(small) / feature_bytes(exact), at_most=MOST_SIZE)
        for draft in arguments.drafts:
            reports = (eaglekit.validate(None, draft, trace=path, runtime=RUNTIME) for path in (exact, small))
            before, after = (report.acceptance.acceptance_length for report in reports)
            change = 100 * abs(after / before - 1)
            show(f"{draft.name}: % of change", change, at_most=MOST_CHANGE, detail=f"{before:.4f} to {after:.4f}")


if __name__ == "__main__":
    main()
