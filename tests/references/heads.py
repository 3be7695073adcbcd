"""What the real engines answer and count with MTP heads, greedily and in float32.

`python -m tests.references.heads [PATTERN...]` runs the cases whose names match, and rewrites heads.json. Beside an
engine's counters, a record has:

- `maths`: the flags under which the naive oracle counts the same.
- `felt`: those of them that change the counters when flipped alone.
- `fresh`, only where the engine's caches go stale: the counters with sound caches, which a replay gives.
- `shift`, only where Gemma 4's assistant drafts at another position than the target's last: the difference.

SmolLM2's records have no `prompts` and no `answers`.
"""

import json
import os
import random
import sys
import tempfile
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

from tests.engines.real.engines import ENGINES
from tests.support.heads import MODELS, save_model, smollm2
from tests.support.heads.assistant import FOLDER
from tests.support.heads.cases import CASES, SGLANG
from tests.support.heads.files import trained, write_model
from tests.support.heads.oracle import Oracle
from tests.support.heads.stale import StaleCache
from tests.support.targets import SPECIAL, TOKENS

STORED = Path(__file__).with_name("heads.json")
NEW_TOKENS = 32
_DRAW = random.Random(0)
# Short ones feel the first slot.
PROMPTS = [[_DRAW.randrange(len(SPECIAL), len(TOKENS)) for _ in range(length)] for length in (2, 11, 3, 6, 2, 4, 19, 3)]
_TOWERS = ("model.visual.", "vision_model.", "vit_large_projector.")  # an engine's own config declares none


def _saved(case, folder):
    return smollm2.save_smollm2(folder) if case.model == "smollm2" else save_model(case.model, folder)


def _saved_for_engine(case, folder):
    if not case.config:
        return _saved(case, folder)
    tensors = {
        name.replace("language_model.", ""): tensor
        for name, tensor in trained(case.model).items()
        if not name.startswith(_TOWERS)
    }
    return write_model(replace(MODELS[case.model], config=case.config), folder, tensors)


def _requests(case):
    return (smollm2.prompts(), smollm2.NEW_TOKENS) if case.model == "smollm2" else (PROMPTS, NEW_TOKENS)


def _command(case, folder):
    assistant = (folder / FOLDER).is_dir() and str(folder / FOLDER)
    if case.engine == SGLANG:
        method = f"NEXTN --speculative-draft-model-path {assistant}" if assistant else "EAGLE"
        return (
            f"python -m sglang.launch_server --model-path {folder} {case.flags} --speculative-algorithm {method} "
            f"--speculative-num-steps {case.k} --speculative-eagle-topk 1 --speculative-num-draft-tokens {case.k + 1}"
        )
    speculation = {"method": "mtp", "num_speculative_tokens": case.k} | ({"model": assistant} if assistant else {})
    return f"vllm serve {folder} {case.flags} --speculative-config '{json.dumps(speculation)}'"


def served(case, folder, run):
    """The engine's counters and answers."""
    command = _command(case, _saved_for_engine(case, folder))
    theirs = run(command, *_requests(case), dtype="float32", label=case.name.replace(" ", "-"))
    assert theirs["outcome"] == "ran", theirs
    accepted = theirs["accepted"] + [0] * (case.k - len(theirs["accepted"]))
    return {"drafts": theirs["drafts"], "accepted": accepted}, theirs["answers"]


def _recorded(case, folder, counters, answers):
    """It raises unless the oracle equals the engine."""
    prompts, new_tokens = _requests(case)
    oracle = Oracle(MODELS.get(case.model, smollm2.MODEL), _saved(case, folder), prompts, new_tokens, case.k)
    oracle.head.shift = case.shift
    assert oracle.answers() == answers, "the answers differ"

    def count(**changes):
        new_cache = (lambda: StaleCache(rewinds=case.engine != SGLANG)) if case.stale else lambda: None
        return oracle.counters(replace(case.maths, **changes), new_cache)

    assert count() == counters, f"{count()} here, {counters} there"
    flags = asdict(case.maths)
    record = {"model": case.model, "engine": case.engine, "k": case.k, "new_tokens": new_tokens, **counters}
    record |= {"maths": flags, "felt": [flag for flag in flags if count(**{flag: not flags[flag]}) != counters]}
    if case.shift:
        record["shift"] = case.shift
    if case.stale:
        record["fresh"] = oracle.counters(case.maths)
    return record if case.model == "smollm2" else record | {"prompts": prompts, "answers": answers}


def _store(name, record):
    stored = (json.loads(STORED.read_text()) if STORED.exists() else {}) | {name: record}
    lines = [f"  {json.dumps(each)}: {json.dumps(stored[each])}" for each in CASES if each in stored]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _refresh(case, run):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _store(case.name, _recorded(case, Path(scratch), *served(case, Path(scratch), run)))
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
