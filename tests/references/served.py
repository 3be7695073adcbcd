"""Logs with sampling settings of their own, n-gram lookup and a draft model, and what the real engines made of them.

`python -m tests.references.served [NAME...]` runs each printed launch command on its engine, and rewrites served.json.
The prompts are model-written.
"""

import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import eaglekit
from eaglekit.io.text import digest
from eaglekit.trace.format import read_trace
from tests.engines.real.engines import ENGINES
from tests.support.hub import download_or_skip
from tests.support.paths import EXAMPLE, SMOLLM2
from tests.support.zoo import write_prompts

STORED = Path(__file__).with_name("served.json")
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CPU, GPU, SGLANG = "vllm@0.32+cpu", "vllm@0.32+gpu", "sglang@1.0"
SHORTER = "--max-model-len 1024"  # two models' caches must fit

TOPICS = ("rivers", "bread", "trains", "bees", "chess", "glass", "tides", "maps")
PROSE = [f"Write a paragraph about {topic}." for topic in TOPICS]
PEOPLE = [f"Invent a person who studies {topic}. Answer in JSON." for topic in TOPICS]
EDITS = [
    f"Correct the spelling, and repeat the text: I have allways liked {topic}, and my sister knows that I have allways "
    f"liked {topic}, becuase we talk about {topic} every evening, and we talk about the weather every morning."
    for topic in TOPICS
]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "likes": {"type": "array"}},
    "required": ["name", "age"],
}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}}
TOOLS = [{"type": "function", "function": {"name": "add_person", "parameters": PERSON}}]
MIXED = [
    {},
    {"repetition_penalty": 1.3, "max_tokens": 20},
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.7, "repetition_penalty": 0.9},
    {"stop": [". The", "game"]},
    {"stop_token_ids": [30], "min_tokens": 30},
    {"max_tokens": 7, "presence_penalty": -0.5},
    {"ignore_eos": True, "frequency_penalty": 2},
]
CONSTRAINED = [
    {"response_format": {"type": "json_object"}},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add_person"}}},
    {"tools": TOOLS, "tool_choice": "required"},
    {"structured_outputs": {"regex": "The person is [A-Z][a-z]+, and is [0-9]{2} years old\\."}},
    {"structured_outputs": {"choice": ["A person who plays chess.", "Nobody at all."]}},
    SCHEMA | {"repetition_penalty": 1.2},
    {},
    SCHEMA | {"max_tokens": 9},
]
FOR_SGLANG = [
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 1.2, "presence_penalty": 1.0, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.3, "logit_bias": {"260": 3, "28": -5}},
    {"stop": [". The", "bees"]},
]


@dataclass(frozen=True)
class Case:
    engine: str
    texts: list
    requests: list = field(default_factory=lambda: [{}])  # in turn
    draft: str = "eagle3"
    target: str = SMOLLM2
    generation: dict = field(default_factory=dict)  # added to the target's generation config
    decoding: dict = field(default_factory=dict)
    new_tokens: int = 48
    flags: str = ""  # for the engine, beside the printed ones


CASES = {
    "penalties": Case(CPU, PROSE, decoding={"repetition_penalty": 1.2, "presence_penalty": 0.5}),
    "generation config": Case(CPU, PROSE, [{}, {"repetition_penalty": 1}], generation={"repetition_penalty": 1.3}),
    "mixed settings": Case(CPU, PROSE, MIXED),
    "mixed settings, GPU runner": Case(GPU, PROSE[:4], MIXED, new_tokens=24),
    "JSON schema": Case(CPU, PEOPLE, [SCHEMA]),
    "JSON schema, GPU runner": Case(GPU, PEOPLE[:3], [SCHEMA], new_tokens=24, flags="--async-scheduling"),
    "other grammars": Case(CPU, PEOPLE, CONSTRAINED),
    "n-gram": Case(CPU, EDITS + PROSE, draft="ngram", new_tokens=64),
    "n-gram, short": Case(
        CPU, PROSE, MIXED, "ngram", decoding={"prompt_lookup_min": 1, "prompt_lookup_max": 3, "k": 5}
    ),
    "n-gram, JSON schema": Case(CPU, PEOPLE, [SCHEMA], "ngram", decoding={"prompt_lookup_max": 1}),
    "n-gram, GPU runner": Case(
        GPU, EDITS[:3], draft="ngram", decoding={"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    ),
    "draft model": Case(CPU, PROSE, draft=SMOLLM2, target=LARGER, flags=SHORTER),
    "draft model, JSON schema": Case(CPU, PEOPLE[:4], [SCHEMA], SMOLLM2, LARGER, new_tokens=32, flags=SHORTER),
    "SGLang's penalties": Case(SGLANG, PROSE, FOR_SGLANG),
    "SGLang's draft model": Case(SGLANG, PROSE[:4], draft=SMOLLM2, target=LARGER, new_tokens=32),
}


def _target(case, folder):
    source = download_or_skip(case.target)
    if not case.generation:
        return str(source)
    copy = shutil.copytree(source, folder / "target", copy_function=lambda a, b: os.symlink(Path(a).resolve(), b))
    generation = json.loads((copy / "generation_config.json").read_text()) | case.generation
    (copy / "generation_config.json").unlink()
    (copy / "generation_config.json").write_text(json.dumps(generation))
    return str(copy)


def _draft(case, target, folder):
    if case.draft != "eagle3":
        return case.draft if case.draft == "ngram" else str(download_or_skip(case.draft))
    eaglekit.convert(EXAMPLE, folder / "draft", target, options=eaglekit.Conversion(engines=(case.engine,)))
    return folder / "draft"


def _requests(case):
    return [case.requests[index % len(case.requests)] for index in range(len(case.texts))]


def measured(case, folder, *, live=False):
    """eaglekit's report."""
    folder.mkdir(exist_ok=True)
    pairs = zip(case.texts, _requests(case), strict=True)
    log = ({"request": {"messages": [{"role": "user", "content": text}], **own}} for text, own in pairs)
    target = _target(case, folder)
    return eaglekit.validate(
        target,
        _draft(case, target, folder),
        engine=case.engine,
        live=live,
        prompts=eaglekit.Prompts(file=write_prompts(folder / "log.jsonl", log)),
        decoding=eaglekit.Decoding(**{"k": 3, "max_new_tokens": case.new_tokens} | case.decoding),
        runtime=eaglekit.Runtime(device="cpu", dtype="float32"),
    )


def counters(report, engine):
    """As the engine's are stored. SGLang has no count of draft tokens."""
    acceptance = report.acceptance
    found = {"drafts": acceptance.drafts, "accepted": list(acceptance.accepted_per_position)}
    return found if engine == SGLANG else found | {"draft_tokens": acceptance.draft_tokens}


def answers(report):
    return [digest(each.output_ids())[:8] for each in read_trace(Path(report.trace.path)).recordings]


def served(case, report, run):
    """What the engine counts and answers, under the command that the report has for it."""
    prompts = [each.prompt_ids() for each in read_trace(Path(report.trace.path)).recordings]
    command = f"{report.engines[0].launch} {case.flags}"
    theirs = run(command, prompts, case.new_tokens, dtype="float32", requests=_requests(case))
    assert theirs.pop("outcome") == "ran", theirs
    return theirs | {"answers": [digest(answer)[:8] for answer in theirs["answers"]]}


def main(names):
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    for name in names or CASES:
        case, engine = CASES[name], ENGINES[CASES[name].engine]
        with tempfile.TemporaryDirectory() as scratch, engine.imported(os.environ[engine.variable], "/tmp") as run:
            report = measured(case, Path(scratch))
            stored[name] = served(case, report, run)
        ours = counters(report, case.engine) | {"answers": answers(report)}
        print(name, "agrees" if ours == stored[name] else f"differs: {ours} here, {stored[name]} there", flush=True)
        lines = [f"  {json.dumps(each)}: {json.dumps(stored[each])}" for each in CASES if each in stored]
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
