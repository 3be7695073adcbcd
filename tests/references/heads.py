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
from tests.support.heads.assistant import FOLDER
from tests.support.heads.configs import WINDOW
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
    flags: str = ""  # for the engine

    @property
    def name(self):
        return f"{self.model} {self.engine} k={self.k}"


def _on_vllm(model, maths, **options):
    return [Case(model, runner, maths, **options) for runner in (CPU, GPU)]


_USUAL = Maths()
_ZEROED = Maths(zero_first=True)
_GLM = replace(_ZEROED, normed_feedback=False)
_MIMO = replace(_ZEROED, state_first=True)
_ERNIE = replace(_ZEROED, last_norm=False)
_STEP = Maths(normed_input=False, normed_feedback=False, per_step=True, own_output=True)
_TEXT_ONLY = "--language-model-only"
_NOT_RECURRENT = "--no-enable-prefix-caching"  # with it, vLLM asserts that a hybrid has recurrent layers
_WIDER = f"""--hf-overrides '{{"sliding_window_size": {WINDOW + 1}}}'"""  # as transformers reads MiMo-V2's window
_LISTED = [
    *_on_vllm("qwen3_5", _USUAL, flags=f"{_TEXT_ONLY} {_NOT_RECURRENT}"),
    *_on_vllm("qwen3_next", _USUAL, flags=_NOT_RECURRENT),
    Case("qwen3_next", CPU, _USUAL, 5, _NOT_RECURRENT),
    *_on_vllm("deepseek", _ZEROED),
    Case("deepseek", CPU, _ZEROED, 1),
    *_on_vllm("glm", _GLM),
    Case("glm", CPU, _GLM, 5),
    Case("glm_three", CPU, _GLM),
    *(Case("glm_three", GPU, replace(_GLM, per_step=True), k) for k in (2, 3, 6)),
    *_on_vllm("glm_lite", _GLM),
    *_on_vllm("mimo", replace(_MIMO, normed_input=False)),
    Case("mimo", CPU, replace(_MIMO, normed_input=False), 2),
    *_on_vllm("mimo_v2", _USUAL, flags=_WIDER),
    *_on_vllm("ernie", replace(_ERNIE, rotates_halves=True)),
    *_on_vllm("exaone", _USUAL),
    *_on_vllm("exaone4_5", _USUAL, flags=_TEXT_ONLY),
    *_on_vllm("hy3", _ZEROED),
    *_on_vllm("step", _STEP, flags=_TEXT_ONLY),
    *_on_vllm("nemotron_h", _USUAL, flags=_NOT_RECURRENT),
    *_on_vllm("minimax_m3", _GLM, flags=_TEXT_ONLY),
    *_on_vllm("deepseek_v32", _ZEROED),
    *_on_vllm("glm_moe_dsa", _ZEROED),
    *_on_vllm("gemma4", _USUAL, flags=_TEXT_ONLY),
    *_on_vllm("gemma4_ordered", _USUAL, flags=_TEXT_ONLY),
    Case("mimo", SGLANG, _MIMO),
    Case("ernie", SGLANG, _ERNIE),
    Case("step", SGLANG, _STEP),
    Case("mimo_v2", SGLANG, Maths(per_step=True, rereads_target=True)),
    *(
        Case(model, SGLANG, _USUAL)
        for model in (
            "qwen3_5",
            "qwen3_next",
            "deepseek",
            "glm",
            "glm_three",
            "glm_lite",
            "exaone",
            "exaone4_5",
            "hy3",
            "nemotron_h",
            "deepseek_v32",
            "glm_moe_dsa",
            "gemma4",
            "gemma4_ordered",
        )
    ),
]
CASES = {case.name: case for case in _LISTED}


def _prompts():
    draw = random.Random(0)
    return [[draw.randrange(len(SPECIAL), len(TOKENS)) for _ in range(length)] for length in PROMPT_LENGTHS]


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
    """The case, with the engine's answers and counters."""
    prompts, label = _prompts(), case.name.replace(" ", "-")
    theirs = run(_command(case, save_model(case.model, folder)), prompts, NEW_TOKENS, dtype="float32", label=label)
    assert theirs["outcome"] == "ran", theirs
    return {
        "model": case.model,
        "engine": case.engine,
        "k": case.k,
        "flags": case.flags,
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
