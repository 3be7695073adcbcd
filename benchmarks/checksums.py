"""What verifying a trace's checksums adds to a replay of it.

usage: python -m benchmarks.checksums TRACE [DRAFT]
"""

import statistics
import sys
import time
from pathlib import Path

import eaglekit
from benchmarks.timing import EXAMPLE, show
from eaglekit.trace import checksums, reading


def main(trace: Path, draft: Path = EXAMPLE) -> None:
    checksum, spent = checksums.checksum, []

    def timed_checksum(*arguments: object) -> str:
        began = time.perf_counter()
        value = checksum(*arguments)
        spent.append(time.perf_counter() - began)
        return value

    checksums.checksum = reading.checksum = timed_checksum
    shares = []
    for _ in range(5):
        spent.clear()
        began = time.perf_counter()
        eaglekit.validate(None, draft, trace=trace, runtime=eaglekit.Runtime(device="cpu"))
        seconds = time.perf_counter() - began
        shares.append(100 * sum(spent) / seconds)
    detail = f"{1000 * sum(spent):.0f} ms of {seconds:.2f} s, imports excluded; {trace.stat().st_size / 1e6:.0f} MB"
    show("Checksums: % of a replay", statistics.median(shares), at_most=5, detail=detail)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
