"""Bounds on untrusted input, far above real use. docs/safety.md lists them."""

import json
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import lru_cache

from eaglekit.findings import Code, EaglekitError

CONFIG_BYTES = 32 << 20
RECIPE_BYTES = 1 << 20
HEADER_BYTES = 100 << 20
DATA_BYTES = 2 << 30  # prompt files, reports and tokenizers
NESTING = 64
TENSORS = 1_000_000
DIMENSIONS = 8
DIMENSION = 1 << 31
LAYERS = 1024
PROMPT_CHARACTERS = 4_000_000
PATTERN_SECONDS = 2

_SECONDS_PER_MATCH = 5e-6  # allowed on top of the limit; a sound pattern takes a tenth of it
_CAN_BACKTRACK = re.compile(r"[*+?{|]")
_TRIAL = """
import json, re, sys
patterns, names = json.load(sys.stdin)
for index, pattern in enumerate(patterns):
    print(index, flush=True)
    try:
        # With a tail that never matches, every path is tried: libraries add tails of their own.
        match = re.compile(f"(?:{pattern})(?!)").match
    except Exception:
        try:
            match = re.compile(pattern).match
        except Exception:
            continue
    for name in names:
        match(name)
"""


class SlowPattern(EaglekitError):
    """A pattern that would hang eaglekit, and the engine too."""


@lru_cache(maxsize=256)
def _first_slow(patterns: tuple[str, ...], names: tuple[str, ...]) -> str | None:
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _TRIAL],
            input=json.dumps([patterns, names]).encode(),
            capture_output=True,
            timeout=PATTERN_SECONDS + _SECONDS_PER_MATCH * len(patterns) * len(names),
            check=False,
        )
    except subprocess.TimeoutExpired as stopped:
        started = (stopped.stdout or b"0").split()
        return patterns[int(started[-1])]
    return None


def refuse_slow_patterns(patterns: Iterable[str], names: Iterable[str], file: str) -> None:
    """Call this before matching any of the patterns against any of the names."""
    risky = tuple(dict.fromkeys(pattern for pattern in patterns if _CAN_BACKTRACK.search(pattern)))
    tried = tuple(sorted(set(names)))
    if risky and tried and (slow := _first_slow(risky, tried)):
        raise SlowPattern(
            Code.BAD_FILE,
            f"In {file}, quantization_config has the regular expression {slow!r:.200}, which does not finish within "
            f"the limit of {PATTERN_SECONDS} seconds.",
            "Simplify it, without one repeat inside another, or list the modules by name.",
        )
