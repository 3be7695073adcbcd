"""The self-check's share of a default recording, in CPU seconds of one process: SmolLM2-135M on the built-in prompts.

usage: python -m benchmarks.self_check [DTYPE]
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import eaglekit
from benchmarks.timing import TARGET, show


def main(dtype: Any = "auto") -> None:
    from eaglekit.target.check.reference import Reference
    from eaglekit.target.check.sample import SelfCheck

    spent, check = [], SelfCheck.check_generated

    def timed_check(*arguments: Any) -> None:
        began = time.process_time()
        check(*arguments)
        spent.append(time.process_time() - began)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(SelfCheck, "check_generated", timed_check),
        mock.patch.object(Reference, "read", autospec=True, side_effect=Reference.read) as read,
    ):
        report = eaglekit.record(TARGET, Path(folder, "trace"), runtime=eaglekit.Runtime(dtype=dtype))
    if any(finding.code is eaglekit.Code.SELF_CHECK for finding in report.findings):
        sys.exit(f"The self-check found a difference: {report.findings}")
    whole = time.process_time()
    tokens = sum(len(call.args[0].tokens) for call in read.call_args_list)
    detail = f"{sum(spent):.2f} of {whole:.1f} s; {read.call_count} passes over {tokens} tokens"
    show("Self-check, percent of a recording", 100 * sum(spent) / whole, at_most=5, detail=detail)


if __name__ == "__main__":
    main(*sys.argv[1:])
