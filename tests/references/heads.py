"""What the real engines answer and count with the tiny MTP models, greedily and in float32.

`python -m tests.references.heads [PATTERN...]` runs the cases whose names match, and rewrites heads.json. Beside an
engine's counters it stores `maths`, the flags under which the naive oracle counts the same, and `felt`, those of them
that change the counters when flipped alone.
"""

import json
import os
import random
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

from tests.engines.real.engines import ENGINES
from tests.support.heads import MODELS, save_model
from tests.support.heads.maths import Maths
from tests.support.heads.oracle import Oracle
from tests.support.targets import SPECIAL, TOKENS

STORED = Path(__file__).with_name("heads.json")
CPU, GPU, SGLANG = "vllm@0.32+cpu", "vllm@0.32+gpu", "sglang@1.0"
PROMPT_LENGTHS = (2, 11, 3, 6, 2, 4, 19, 3)  # short ones feel the first slot
NEW_TOKENS = 32


@dataclass(frozen=True)
class Case:
    model: str
    engine: str
    maths: Maths
    k: int = 3

    @property
    def name(self):
        return f"{self.model} {self.engine} k={self.k}"


USUAL = Maths()
ZEROED = Maths(zero_first=True)
_GLM = replace(ZEROED, normed_feedback=False)
_MIMO = replace(ZEROED, state_first=True)
_ERNIE = replace(ZEROED, last_norm=False)
_LISTED = [
    Case("qwen3_5", CPU, USUAL),
    Case("qwen3_next", CPU, USUAL),
    Case("deepseek", CPU, ZEROED),
    Case("glm", CPU, _GLM),
    Case("mimo", CPU, replace(_MIMO, normed_input=False)),
    Case("ernie", CPU, replace(_ERNIE, rotates_halves=True)),
    Case("glm_three", CPU, _GLM),
    *(Case("glm_three", GPU, replace(_GLM, per_step=True), k) for k in (2, 3, 6)),
]
CASES = {case.name: case for case in _LISTED}


def _prompts():
    draw = random.Random(0)
    return [[draw.randrange(len(SPECIAL), len(TOKENS)) for _ in range(length)] for length in PROMPT_LENGTHS]


def _command(case, folder):
    if case.engine == SGLANG:
        return (
            f"python -m sglang.launch_server --model-path {folder} --speculative-algorithm EAGLE "
            f"--speculative-num-steps {case.k} --speculative-eagle-topk 1 --speculative-num-draft-tokens {case.k + 1}"
        )
    speculation = json.dumps({"method": "mtp", "num_speculative_tokens": case.k})
    return f"vllm serve {folder} --speculative-config '{speculation}' --language-model-only"


def served(case, folder, run):
    """The case, with the engine's answers and counters."""
    prompts, label = _prompts(), case.name.replace(" ", "-")
    theirs = run(_command(case, save_model(case.model, folder)), prompts, NEW_TOKENS, dtype="float32", label=label)
    assert theirs["outcome"] == "ran", theirs
    return {
        "model": case.model,
        "engine": case.engine,
        "k": case.k,
        "new_tokens": NEW_TOKENS,
        "drafts": theirs["drafts"],
        "accepted": theirs["accepted"] + [0] * (case.k - len(theirs["accepted"])),
        "prompts": prompts,
        "answers": theirs["answers"],
    }


def explained(case, folder, theirs):
    """The flags under which the oracle equals the engine."""
    oracle = Oracle(MODELS[case.model], folder, theirs["prompts"], theirs["new_tokens"], case.k)
    assert oracle.answers() == theirs["answers"], "the answers differ"
    ours, flags = oracle.counters(case.maths), asdict(case.maths)
    assert ours.items() <= theirs.items(), f"{ours} here, {theirs['drafts']}, {theirs['accepted']} there"
    felt = [flag for flag in flags if oracle.counters(replace(case.maths, **{flag: not flags[flag]})) != ours]
    return {"maths": flags, "felt": felt}


def _store(name, record):
    stored = (json.loads(STORED.read_text()) if STORED.exists() else {}) | {name: record}
    lines = [f"  {json.dumps(each)}: {json.dumps(stored[each])}" for each in CASES if each in stored]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _refresh(case, run):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            theirs = served(case, Path(scratch), run)
            _store(case.name, theirs | explained(case, Path(scratch), theirs))
        except AssertionError as error:
            return f"not stored: {error}"
    return "agrees"


def main(patterns):
    chosen = [case for name, case in CASES.items() if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]
    for name, cases in groupby(sorted(chosen, key=lambda case: case.engine), lambda case: case.engine):
        with ENGINES[name].imported(os.environ[ENGINES[name].variable], tempfile.gettempdir()) as run:
            for case in cases:
                print(case.name, _refresh(case, run), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
