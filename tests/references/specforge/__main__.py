"""Train the runs again, and replace `written/`.

usage: python -m tests.references.specforge PYTHON   (that of an environment from tests/engines/real/install-specforge)
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.references.specforge import RUNS, WRITTEN, train

LEFT_OUT = ("features", "cache", "jobs.json", "*.run.json", "training_state_rank*", "*-latest")

with tempfile.TemporaryDirectory() as scratch:
    train(Path(sys.argv[1]).absolute(), Path(scratch), RUNS, "--relative-paths")
    shutil.rmtree(WRITTEN, ignore_errors=True)
    shutil.copytree(scratch, WRITTEN, ignore=shutil.ignore_patterns(*LEFT_OUT))
