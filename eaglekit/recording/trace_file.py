"""A trace that the user gives. Whatever else they state must be what it was recorded with."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from eaglekit.drafters.checks.drafter import check_target
from eaglekit.drafters.spec.target import Target, open_target, overridden
from eaglekit.findings import Code, EaglekitError, Finding, listing, naming
from eaglekit.io import limits
from eaglekit.migration import files_without_fingerprint
from eaglekit.options import Options, Prompts
from eaglekit.prompts.conversation import Conversation
from eaglekit.prompts.draw import Draw
from eaglekit.prompts.read import read_prompts, stream_prompts
from eaglekit.recording.source import OpenTrace, TraceSource
from eaglekit.recording.stages import DRAWN, drawn_share
from eaglekit.recording.workers import Workers
from eaglekit.sampling import NEUTRAL
from eaglekit.target.load.files import TargetFiles, identify, target_files
from eaglekit.target.session import open_tokenizer, tokenizer_fingerprint
from eaglekit.trace.container import hub_address
from eaglekit.trace.format import read_trace
from eaglekit.trace.identity import (
    IGNORED,
    LOADED_TOKENIZER,
    Identity,
    own_samplings,
    recorded_flags,
    stated_settings,
    under_flags,
)
from eaglekit.trace.records import Trace


def mismatch(what: str, recorded: object, given: object) -> EaglekitError:
    message = f"The trace does not match the {what}: it was recorded with {recorded}, not {given}."
    return EaglekitError(Code.TRACE_MISMATCH, message, "Record it again, or leave that option out.")


def check_files(
    stored: Identity, files: TargetFiles, *, recorded_from: str, loads_alike: Callable[[], bool]
) -> list[Finding]:
    """Raise unless a trace was recorded from these files. Gives a finding for those that it cannot vouch for."""
    name = files.source.name
    given = identify(files, (), stored.settings, trusted=False)
    if not given.goes_by("target", stored.target):
        raise mismatch("target", f"other weights or another config, those of {recorded_from}", name)
    if not given.goes_by("tokenizer", stored.tokenizer) and not loads_alike():
        raise mismatch("tokenizer", "another tokenizer or chat template", f"that of {name}")
    if stored.files is not None:
        if changed := {file for file, _ in stored.files.items() ^ (given.files or {}).items()}:
            raise mismatch("target", f"another version of {listing(sorted(changed))}", f"that of {name}")
    elif unknown := files_without_fingerprint(files.source, files.others):
        message = f"eaglekit 0.1.0 recorded this trace, and kept no fingerprint of the target's {listing(unknown)}."
        return [Finding(Code.TRACE_MISMATCH, message, fix="Record it again, or leave out --target.", undecided=True)]
    return []


def _check_settings(trace: Trace, options: Options) -> None:
    if options.prompts.answers == "generated" and trace.identity.settings.is_logged:
        raise mismatch("setting answers", "logged answers", "generated ones")
    if options.runtime.features not in ("exact", trace.features):
        raise mismatch("setting features", "exact ones", options.runtime.features)
    free = {"skip_long_prompts"}  # a trace that skipped nothing suits that too
    if options.gates.may_stop:
        free.add("seed")  # it then orders the draw
    for name, stated in stated_settings(options).items():
        recorded = getattr(trace.identity.settings, name)
        if name in NEUTRAL and any(name in own for own in trace.identity.requests.values()):
            raise mismatch(f"setting {name}", "each request's own", repr(getattr(options.decoding, name)))
        if recorded != stated and name not in free:
            raise mismatch(f"setting {name}", repr(recorded), repr(stated))


def _check_own_samplings(trace: Trace, given: Sequence[Conversation]) -> None:
    """Under the flags that it was recorded with."""
    flags, settings = recorded_flags(trace.details) or (), trace.identity.settings
    stated = own_samplings([under_flags(each.sampling, settings, flags) for each in given], settings)
    if stated != trace.identity.first(len(given)).requests:
        raise mismatch("prompts", "other sampling settings in their records", "these")


def _drawn_from(trace: Trace) -> int | None:
    """The number of prompts that a recording which stopped by itself had to draw from."""
    count = trace.details.get(DRAWN)
    return count if type(count) is int and len(trace.identity.prompts) <= count < limits.DIMENSION else None


def _read_as_recorded(trace: Trace, prompts: Prompts) -> Sequence[Conversation]:
    settings = trace.identity.settings
    answers: Any = settings.answers
    as_recorded = replace(prompts, all_turns=settings.all_turns, answers=answers)
    with_settings = settings.request_settings != IGNORED
    if drawn := _drawn_from(trace):
        read = partial(stream_prompts, replace(as_recorded, limit=drawn), with_settings=with_settings)
        return Draw(read, settings.seed, is_piped=prompts.is_piped).first(len(trace.identity.prompts[: prompts.limit]))
    return read_prompts(as_recorded, with_settings=with_settings)


def _check_prompts(trace: Trace, prompts: Prompts) -> None:
    recorded = trace.identity.prompts
    if prompts.file is not None:
        given = _read_as_recorded(trace, prompts)
        if tuple(conversation.fingerprint() for conversation in given) != recorded[: prompts.limit]:
            raise mismatch("prompts", f"{len(recorded)} from {trace.details.get('prompts')}", f"these {len(given)}")
        _check_own_samplings(trace, given)
    elif prompts.limit and prompts.limit > (_drawn_from(trace) or len(recorded)):
        raise mismatch("prompts", len(recorded), prompts.limit)


def _check_target(trace: Trace, given: Target) -> list[Finding]:
    """Of a bare config, only that can be compared."""

    def loads_alike() -> bool:
        stored = trace.details.get(LOADED_TOKENIZER)
        return stored is not None and stored == tokenizer_fingerprint(given, trusted=False)

    if given.weight_files():
        files = target_files(given)
        doubts = check_files(trace.identity, files, recorded_from=trace.target.name, loads_alike=loads_alike)
        return doubts + check_target(given)
    if given.source:
        given.source.raise_if_unlisted(even_offline=False)
    if overridden(given.config.values, trace.identity.settings.hf_overrides) != trace.target.config.values:
        raise mismatch("target", f"the config of {trace.target.name}", f"that of {given.name}")
    return []


def _named_as(recorded: Target, given: Target) -> Target:
    """Commands name the target that was given, unless that is only a config, which no engine can serve."""
    if not given.weight_files():
        return recorded
    return replace(recorded, name=given.name, source=given.source, adapter=given.adapter, recorded_revision=None)


def _named_target(trace: Trace) -> Target:
    """For the weights that a trace from the cache lacks."""
    with suppress(EaglekitError):
        if (named := open_target(trace.target.pinned_name)).weight_files():
            return named
    message = f"The trace {trace.name} is from the cache, so it needs the weights of {trace.target.name}."
    raise EaglekitError(Code.BAD_OPTION, message, "Give them with --target, or write a trace with `eaglekit record`.")


class TraceFile(TraceSource):
    def __init__(self, place: str | os.PathLike[str], target: str | os.PathLike[str] | None, options: Options) -> None:
        with naming(hub_address(place) or Path(place), options.prompts.file):
            trace = read_trace(place)
            _check_settings(trace, options)
            _check_prompts(trace, options.prompts)
        self._given = None if target is None else open_target(target)
        if self._given:
            self.findings = _check_target(trace, self._given)
            trace = replace(trace, target=_named_as(trace.target, self._given))
        if not trace.target.tensors():
            lender = self._given
            if not (lender and lender.weight_files()):
                lender = _named_target(trace)
                self.findings = _check_target(trace, lender)
            trace = replace(trace, target=replace(trace.target, tensors=lender.tensors))
        self.trace = trace.first(options.prompts.limit or len(trace.identity.prompts))
        self.target = trace.target
        self.options = options

    @property
    def identity(self) -> Identity:
        return self.trace.identity

    @property
    def features(self) -> str:
        return self.trace.features

    @property
    def has_images(self) -> bool:
        return any(answer.images for answer in self.trace.answers)

    @property
    def details(self) -> Mapping[str, object]:
        return self.trace.details

    @property
    def loaded_tokenizer(self) -> str | None:
        stored = self.trace.details.get(LOADED_TOKENIZER)
        return stored if isinstance(stored, str) else None

    @cached_property
    def tokenizer(self) -> Any:
        """Code runs only for a target that the user named."""
        with suppress(EaglekitError):
            if self._given:
                return open_tokenizer(self._given, trusted=self.options.runtime.trust_remote_code)
            named = open_target(self.target.pinned_name)
            if self.identity.goes_by("tokenizer", target_files(named).tokenizer_fingerprint()):
                return open_tokenizer(named, trusted=False)
        return None

    @contextmanager
    def open(self, layer_ids: Sequence[int], max_k: int, workers: Workers) -> Iterator[OpenTrace]:
        recordings = self.trace.recordings
        share = replace(self.trace, recordings=tuple(workers.share(recordings)))
        if self.is_enough:
            share = drawn_share(share, self.draw_seed, self.is_enough, workers)
        yield OpenTrace(trace=share, path=self.trace.name, requests=len(recordings), reused=True)
