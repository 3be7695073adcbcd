"""How long `diagnose` takes beside a recording, and how often it is right on seeded faults.

usage: python -m benchmarks.diagnose speed DRAFT... [--trace FILE]
       python -m benchmarks.diagnose accuracy [DRAFT...] [--trace FILE] [--faults N] [--seed N]

The drafters are sound ones for SmolLM2. `speed` keeps its recording in --trace, and `accuracy` reuses it. Without
drafters, `accuracy` trains tiny ones of each method.

A fault, or a pair of faults, counts if it costs 3% of the acceptance length on prompts that `diagnose` does not see.
  right      The repair changes only what was broken, and restores 99% of the sound length on those prompts.
             A sound drafter passes.
  abstained  It says that the prompts are too few, and changes at most what was broken.
  missed     It gives a broken drafter no repair, or blames a sound one, without saying so.
  wrong      Any other repair.
"""

import argparse
import itertools
import json
import random
import resource
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

import eaglekit
from benchmarks import timing
from eaglekit.drafters.checks.drafter import open_drafter
from eaglekit.drafters.load import ModelLoader
from eaglekit.engines.deployment import resolve_deployment
from eaglekit.measure.replay.replayer import replayer_for
from eaglekit.options import Options
from eaglekit.progress import silent
from eaglekit.recording.origin import open_origin
from eaglekit.trace.format import read_trace, write_trace
from tests.support import blocks, drafters, targets, zoo
from tests.support.misreadings import Misreading, as_dspark, misread, misreadings

COUNTS = (8, 32)
OUTCOMES = ("right", "abstained", "missed", "wrong")
# The tests' trainer does not run its second step as an engine does, and what it trains without `norm_output` is truly
# better with it. So these have it.
TINY = {
    **{variant: {"norm_output": True} for variant in ("norm-before-residual", "other-taps", "qk-norm", "mla")},
    **{variant: {} for variant in ("eagle1-qwen2", "mistral")},
}
TINY_TOKENS = 32
TINY_BLOCKS = ("dflash", "dflash-causal", "dspark", "dflash2")


@dataclass(frozen=True)
class Subject:
    name: str
    config: dict
    weights: dict


def opened(folder: Path) -> Subject:
    file = folder / "model.safetensors"
    weights = load_file(file) if file.exists() else torch.load(folder / "pytorch_model.bin", weights_only=True)
    return Subject(folder.name, json.loads((folder / "config.json").read_text()), weights)


def cpu_seconds(*arguments: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    timing.eaglekit(*arguments, allowed=(0, 1))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def record(trace: Path) -> float:
    return cpu_seconds(
        "record", "--target", timing.TARGET, "--taps", "all", "--out", trace, "--overwrite", "--no-cache"
    )


def speed(subjects: list[Subject], trace: Path, folder: Path) -> None:
    """With the default prompts. A DFlash drafter becomes a DSpark one that is misread; another gets a wrong RoPE."""
    recording = record(trace)
    for subject in subjects:
        is_block = "dflash_config" in subject.config
        files = (subject.config | {"rope_theta": 100.0}, subject.weights)
        draft = drafters.save(
            folder / subject.name, *(as_dspark(subject.config, subject.weights) if is_block else files)
        )
        search = cpu_seconds("diagnose", draft, "--trace", trace)
        detail = f"{recording:.0f} + {search:.0f} CPU seconds"
        timing.show(
            f"Recording and diagnosing / recording, {subject.name}", 1 + search / recording, at_most=2, detail=detail
        )


def tiny_subjects(seed: int, trace: Path, folder: Path) -> list[Subject]:
    """Trained on the target's answers to other prompts than those of the trace."""
    model, choices = targets.make_target("llama", folder / "target"), random.Random(seed)
    texts = ("".join(choices.choices(targets.TOKENS[6:-1], k=6)) for _ in range(200))
    prompts = eaglekit.Prompts(file=zoo.write_prompts(folder / "prompts.jsonl", ({"prompt": text} for text in texts)))
    zoo.recorded(folder / "target", trace, prompts, decoding=eaglekit.Decoding(max_new_tokens=TINY_TOKENS))
    answered, subjects = blocks.answers(model, 2048, TINY_TOKENS + 4), []
    for variant in (*TINY, *TINY_BLOCKS):
        kind, data = (blocks, {"answered": answered}) if variant in TINY_BLOCKS else (drafters, {"tokens": answered[0]})
        untrained = kind.random_drafter(variant, seed, rope_theta=1e4, **TINY.get(variant, {}))
        subjects.append(Subject(variant, *kind.train(model, *untrained, steps=400, anneal=True, **data)))
    return subjects


def split(trace: Path, folder: Path, choices: random.Random) -> tuple[dict[int, Path], Path]:
    """A trace of each count of prompts, and one of all the others."""
    whole = read_trace(trace)
    with_rounds = [one for one in whole.recordings if one.answer.output_tokens > 12]  # or 4 may not make a half
    shuffled = choices.sample(with_rounds, len(with_rounds))
    paths = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(COUNTS), len(shuffled)]):
        paths.append(folder / f"from-{start}.trace")
        paths[-1].unlink(missing_ok=True)
        chosen = shuffled[start:stop]
        identity = replace(whole.identity, prompts=[whole.identity.prompts[one.answer.conversation] for one in chosen])
        renumbered = [replace(one, answer=replace(one.answer, conversation=index)) for index, one in enumerate(chosen)]
        write_trace(paths[-1], replace(whole, identity=identity, recordings=renumbered))
    return dict(zip(COUNTS, paths, strict=False)), paths[-1]


def length(draft: Path, trace: Path, **overrides: object) -> float:
    """As `validate --as-trained` gives it, without its other chains."""
    options = Options(overrides=eaglekit.Overrides(**overrides))
    origin = open_origin(None, trace, options)
    drafter = open_drafter(draft, options.overrides, origin.target)[0].drafter
    deployment = resolve_deployment(options, origin.target, [drafter], trace=origin.trace)
    deployment = replace(deployment, max_k=deployment.k)
    replayer = replace(replayer_for(origin.trace, deployment, origin.source(deployment, options, silent)), only_k=True)
    tally = replayer.replay(ModelLoader(origin.target, replayer.placement).load(drafter), origin.trace.recordings)
    return tally.acceptance(deployment).acceptance_length


def drawn(subject: Subject, depth: int, choices: random.Random) -> Iterator[tuple[Misreading, ...]]:
    """Each kind in turn, and every fourth with a second fault."""
    while True:
        faults = list(misreadings(subject.config, subject.weights, depth, choices))
        for fault in choices.sample(faults, len(faults)):
            others = [other for other in faults if other.options != fault.options]
            yield (fault, choices.choice(others)) if choices.random() < 0.25 else (fault,)


def outcome(report: eaglekit.Report, faults: tuple[Misreading, ...], restored: float) -> str:
    repair = report.diagnosis.overrides
    if not repair.keys() <= {option for fault in faults for option in fault.options}:
        return "wrong"
    if (repair and restored >= 0.99) or (report.passed and not faults):
        return "right"
    if any(finding.code is eaglekit.Code.UNDECIDED for finding in report.findings):
        return "abstained"
    return "wrong" if repair else "missed"


def trials(subject: Subject, count: int, trace: Path, folder: Path, seed: int) -> Iterator[tuple[int, bool, str]]:
    """The sound drafter, and then so many faults. Gives the count of prompts, whether it is broken, and the outcome."""
    choices, draft = random.Random(f"{seed} {subject.name}"), folder / "draft"
    traces, unseen = split(trace, folder, choices)
    sound = length(drafters.save(draft, subject.config, subject.weights), unseen)

    def diagnosed(faults: tuple[Misreading, ...], share: float) -> Iterator[tuple[int, bool, str]]:
        restored = {"{}": share}
        for prompts, path in traces.items():
            report = eaglekit.diagnose(None, draft, trace=path)
            repair = report.diagnosis.overrides
            if str(repair) not in restored:
                restored[str(repair)] = length(draft, unseen, **repair) / sound
            found, kinds = outcome(report, faults, restored[str(repair)]), " + ".join(each.kind for each in faults)
            shares = f"{share:.1%} to {restored[str(repair)]:.1%}"
            print(f"{subject.name}, {kinds or 'sound'}, {prompts} prompts: {found}, {shares} {repair}", flush=True)
            yield prompts, bool(faults), found

    yield from diagnosed((), 1.0)
    for faults in drawn(subject, read_trace(unseen).target.num_layers, choices):
        if not count:
            return
        drafters.save(draft, *misread(subject.config, subject.weights, *faults))
        if (share := length(draft, unseen) / sound) <= 0.97:
            count -= 1
            yield from diagnosed(faults, share)


def accuracy(subjects: list[Subject], trace: Path, folder: Path, *, faults: int, seed: int) -> None:
    found = Counter(each for subject in subjects for each in trials(subject, faults, trace, folder, seed))
    for prompts, is_broken in itertools.product(COUNTS, (True, False)):
        counts = ", ".join(f"{found[prompts, is_broken, name]} {name}" for name in OUTCOMES)
        print(f"{'Broken' if is_broken else 'Sound'}, on {prompts} prompts: {counts}")
    total = faults * len(subjects)
    timing.show("Faults right on 32 prompts, %", 100 * found[32, True, "right"] / total, at_least=95)
    for prompts in COUNTS:
        wrong = found[prompts, True, "wrong"] + found[prompts, False, "wrong"]
        timing.show(f"Wrong repairs on {prompts} prompts, %", 100 * wrong / (total + len(subjects)), at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("drafts", nargs="*", type=Path)
    parser.add_argument("--trace", type=Path)
    parser.add_argument("--faults", type=int, default=10, help="for each drafter")
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, subjects = Path(scratch), list(map(opened, arguments.drafts))
        trace = arguments.trace if subjects and arguments.trace else folder / "trace"
        if arguments.what == "speed":
            speed(subjects or [opened(timing.EXAMPLE)], trace, folder)
            return
        if subjects and not trace.exists():
            record(trace)
        subjects = subjects or tiny_subjects(arguments.seed, trace, folder)
        accuracy(subjects, trace, folder, faults=arguments.faults, seed=arguments.seed)


if __name__ == "__main__":
    main()
