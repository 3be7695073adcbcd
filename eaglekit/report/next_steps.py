"""What to do after a command, as commands to paste. They repeat whatever the user had to state."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

from eaglekit.drafters.alternatives import Lookup
from eaglekit.drafters.mtp.head import Head
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import GATING_ENGINES
from eaglekit.engines.deployment import Deployment, trained_k
from eaglekit.engines.model_refs import local
from eaglekit.engines.readers import DRAFTING_TREES
from eaglekit.findings import Code, Finding, Remedy, errors
from eaglekit.io.privacy import is_switch
from eaglekit.io.source import ModelName
from eaglekit.io.text import Json
from eaglekit.options import DEFAULT_K, Options, Overrides, Prompts, Serving, changed_values
from eaglekit.report.record import EngineVerdict, NextStep
from eaglekit.rules import completed
from eaglekit.sampling import NEUTRAL, RANGES
from eaglekit.trace.identity import settings_for

_FLAGS = {"layout": "--from", "config": "--draft-config", "taps": "--taps", "rope_theta": "--rope-theta"}
_JSON_WORDS = ("true", "false", "null", "nan", "infinity")


def spelled(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def override_flags(overrides: Overrides) -> Iterator[str]:
    for name, value in changed_values(overrides).items():
        if name in _FLAGS:
            yield from (_FLAGS[name], spelled(value))
        else:
            yield from ("--set", f"{name}={spelled(value)}")


def new_folder(name: ModelName, suffix: str) -> str:
    """A free name beside the user, and outside the drafter."""
    path = Path(os.fspath(name).partition("@")[0]).absolute().resolve()
    parent = os.path.relpath(path.parent) if Path.cwd().is_relative_to(path) else ""
    numbers = itertools.chain([""], map(str, itertools.count(2)))
    names = (os.path.join(parent, f"{path.name}-{suffix}{number}") for number in numbers)
    return local(next(each for each in names if not os.path.lexists(each))).name


@dataclass(frozen=True, slots=True)
class _Private:
    """A word of a command that ends in private text. Reports give a shell variable in its place."""

    start: str
    text: str
    variable: str


_Word = str | _Private


def _joined(words: Sequence[_Word], *, with_text: bool) -> str:
    def quoted(word: _Word) -> str:
        if isinstance(word, str):
            return shlex.quote(word)
        if with_text:
            return shlex.quote(word.start + word.text)
        return f'{shlex.quote(word.start) if word.start else ""}"${{{word.variable}:?}}"'

    return " ".join(map(quoted, words))


def _plain_flags(values: Mapping[str, object]) -> Iterator[str]:
    """For the options whose flag is their name."""
    for name, value in values.items():
        yield "-k" if name == "k" else f"--{name.replace('_', '-')}"
        if value is not True:
            yield local(value).name if isinstance(value, Path) else spelled(value)


def _template_value(value: object) -> str:
    """The command line reads a value as JSON where it can, so only a plain word goes without quotes."""
    is_word = isinstance(value, str) and value[:1].isalpha() and value.lower() not in _JSON_WORDS
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)


def _prompt_flags(prompts: Prompts) -> Iterator[_Word]:
    values = changed_values(prompts)
    if file := values.pop("file", None):
        yield from ("--prompts", local(file).name)
    if (system := values.pop("system", None)) is not None:
        yield from ("--system", _Private("", system, "SYSTEM_PROMPT"))
    for name, value in values.pop("template_options", {}).items():
        text, variable = _template_value(value), f"TEMPLATE_{re.sub('[^A-Z0-9]', '_', name.upper())}"
        yield from ("--template-option", f"{name}={text}" if is_switch(value) else _Private(f"{name}=", text, variable))
    yield from _plain_flags(values)


def _measuring_flags(options: Options) -> Iterator[_Word]:
    yield from _prompt_flags(options.prompts)
    tree = {"tree": astuple(options.decoding.tree)} if options.decoding.tree else {}
    yield from _plain_flags(changed_values(options.decoding) | tree)
    yield from _plain_flags(changed_values(Serving(gpu=options.serving.gpu, concurrency=options.serving.concurrency)))
    runtime = changed_values(options.runtime)
    for device, size in runtime.pop("max_memory", {}).items():
        yield from ("--max-memory", f"{device}={size}")
    if "cache" in runtime:
        runtime["no_cache"] = not runtime.pop("cache")
    yield from _plain_flags(runtime)


@dataclass(frozen=True, slots=True)
class Invocation:
    draft: ModelName
    target: ModelName | None  # None where the drafter names it
    options: Options = field(default_factory=Options)
    trace: ModelName | None = None

    def _words(self, name: str, *words: _Word) -> list[_Word]:
        serving = self.options.serving
        line: list[_Word] = ["eaglekit", name, local(self.draft).name, *words]
        if self.target is not None:
            line += ["--target", local(self.target).name]
        line += override_flags(self.options.overrides)
        if serving.hf_overrides:
            line += ["--hf-overrides", json.dumps(serving.hf_overrides)]
        return [*line, *_plain_flags(changed_values(replace(serving, hf_overrides={}, gpu=None, concurrency=None)))]

    def step(self, purpose: str, name: str, *words: str) -> NextStep:
        """Of a command that runs no model."""
        return NextStep(purpose, _joined(self._words(name, *words), with_text=True))

    def _measuring_step(self, purpose: str, name: str, *words: str) -> NextStep:
        """The same run: on the same answers, with the same settings."""
        if self.trace is None:
            line = self._words(name, *words)
        else:
            line = replace(self, target=None)._words(name, *words, "--trace", local(self.trace).name)
        line += _measuring_flags(self.options)
        return NextStep(purpose, _joined(line, with_text=self.options.samples), _joined(line, with_text=True))

    def checking(self) -> NextStep:
        return self.step("see which engines read it correctly", "check")

    def measuring(self, purpose: str = "measure it", engines: Sequence[str] = ()) -> NextStep:
        """`engines` are known to serve it. One is named, unless the default gate asks one of them anyway."""
        if self.options.as_trained:
            return self._measuring_step(purpose, "validate", "--as-trained")
        is_asked_anyway = not engines or set(engines) & set(GATING_ENGINES)
        return self._measuring_step(purpose, "validate", *([] if is_asked_anyway else ["--engine", engines[0]]))

    def looking_up(self, target: str) -> NextStep:
        decoding = replace(self.options.decoding, tree=None, sample_drafts=False)
        options = replace(self.options, overrides=Overrides(), decoding=decoding)
        return Invocation(Lookup.name, self.target or target, options, self.trace).measuring("measure n-gram lookup")

    def diagnosing(self) -> NextStep:
        return self._measuring_step("look for the cause", "diagnose")

    def converting(
        self, purpose: str, engines: Sequence[str] = (), out: str | None = None, *, with_overlay: bool = False
    ) -> NextStep:
        flags = [word for engine in engines for word in ("--engine", engine)]
        if with_overlay:
            flags += ["--target-out", new_folder(self.draft, "target")]
        return self.step(purpose, "convert", out or new_folder(self.draft, "converted"), *flags)

    def grafting(self, target: str, engines: Sequence[str]) -> NextStep:
        """For a model with an MTP head."""
        flags = [word for engine in engines for word in ("--engine", engine)]
        given = replace(self, target=self.target or target)
        return given.step("put the head in place", "convert", "--target-out", new_folder(target, "with-head"), *flags)


def newest_verdicts(verdicts: Sequence[EngineVerdict] | None) -> dict[str, EngineVerdict]:
    """By engine, that of the last release that was asked."""
    return {verdict.engine.partition("@")[0]: verdict for verdict in verdicts or ()}


def serving_steps(verdicts: Sequence[EngineVerdict] | None, *, as_tree: bool = False) -> tuple[NextStep, ...]:
    return tuple(
        NextStep(f"serve it with {engine}", verdict.launch)
        for engine, verdict in newest_verdicts(verdicts).items()
        if verdict.launch and (not as_tree or engine in DRAFTING_TREES)
    )


def _inherited_sampling(deployment: Deployment, stated: Options) -> Json:
    """The settings that only the baseline gave."""
    ours, unaided = deployment.settings.sampling, settings_for(stated, deployment.target, as_sglang=False).sampling
    names = NEUTRAL if deployment.settings.is_logged else RANGES
    return {name: getattr(ours, name) for name in names if getattr(ours, name) != getattr(unaided, name)}


def options_for(deployment: Deployment, drafter: Drafter | Head, stated: Options) -> Options:
    """Those with which a later command arrives at the same deployment, even without the baseline or the trace."""
    is_implied = deployment.tree or deployment.k == (trained_k(drafter) or DEFAULT_K)
    decoding = replace(stated.decoding, k=None if is_implied else deployment.k, tree=deployment.tree)
    if stated.gates.baseline:
        decoding = replace(decoding, **_inherited_sampling(deployment, stated))
    return replace(stated, decoding=decoding, serving=deployment.serving)


def _remedies(findings: Iterable[Finding]) -> set[Remedy | None]:
    return {completed(finding).remedy for finding in errors(findings)}


def after_low_acceptance(findings: Iterable[Finding], given: Invocation) -> tuple[NextStep, ...]:
    """Empty unless that is all that failed."""
    return (given.diagnosing(),) if _remedies(findings) == {Remedy.DIAGNOSE} else ()


def after_failure(findings: Sequence[Finding], given: Invocation, engines: Sequence[str]) -> tuple[NextStep, ...]:
    """Low acceptance beside an engine's error may be its effect, so a conversion comes first."""
    remedies = _remedies(findings) - {Remedy.DIAGNOSE}
    if remedies and None not in remedies:
        return (given.converting("convert it", engines, with_overlay=Remedy.CONVERT_WITH_OVERLAY in remedies),)
    return after_low_acceptance(findings, given)


def after_head_failure(
    findings: Sequence[Finding], given: Invocation, engines: Sequence[str], head: Head, target: Target
) -> tuple[NextStep, ...]:
    """`convert` can mend what is wrong with the packaging, if the head that was named is whole."""
    codes = {finding.code for finding in errors(findings)}
    if codes & {Code.MTP_HEAD_MISSING, Code.MTP_OTHER_HEAD, Code.QUANTIZATION_SCOPE} and not head.missing:
        return (given.grafting(target.pinned_name, engines),)
    return after_low_acceptance(findings, given)
