import json
import subprocess
from pathlib import Path

import pytest

from eaglekit.prompts.read import BUILT_IN
from tests.engines.real.running import LIMIT, NEW_TOKENS, interpreter


@pytest.fixture
def vllm(tmp_path):
    """Gives vLLM's counters, or None if it failed."""
    python = interpreter("EAGLEKIT_VLLM_PYTHON")

    def run(target, draft, method, prompts=BUILT_IN, limit=LIMIT, k=3, dtype="float32"):
        output = tmp_path / "counts.json"
        arguments = [target, draft, method, k, prompts, limit, NEW_TOKENS, dtype, output]
        done = subprocess.run([python, Path(__file__).with_name("vllm_counts.py"), *map(str, arguments)], check=False)
        counts = None if done.returncode else json.loads(output.read_text())
        return counts and counts | {"length": 1 + counts["accepted_tokens"] / counts["drafts"]}

    return run
