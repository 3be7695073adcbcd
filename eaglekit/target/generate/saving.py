"""Answers are stored as they end, so that an interrupted run loses little more than those under way."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from eaglekit.progress import Advanced
from eaglekit.target.check.sample import SelfCheck
from eaglekit.target.encode.encoder import Request
from eaglekit.target.generate.generator import Generator
from eaglekit.trace.records import Recording, RequestKey

_SECONDS_BETWEEN_PARTS = 3.0


class Saver:
    """Those that the self-check will take wait for it. So a run that resumes cannot leave that check out."""

    def __init__(self, generator: Generator, check: SelfCheck, keep: Callable[[Sequence[Recording]], None]) -> None:
        self._generator, self._check, self._keep = generator, check, keep
        self._saved: dict[RequestKey, Recording] = {}  # of waves that have not ended, as when memory ran out
        self._saved_at = time.monotonic()

    def _save(self, recordings: Sequence[Recording]) -> None:
        if new := {each.answer.key: each for each in recordings if each.answer.key not in self._saved}:
            self._keep(list(new.values()))
            self._saved |= new
            self._saved_at = time.monotonic()

    def _save_now_and_then(self, checked: set[RequestKey], ended: Sequence[Recording]) -> None:
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_PARTS:
            self._save([each for each in ended if each.answer.key not in checked])

    def answer(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        recordings = [self._saved[each.key] for each in requests if each.key in self._saved]
        if left := [each for each in requests if each.key not in self._saved]:
            checked = {each.key for each in self._check.sample(requests)}
            generator = replace(self._generator, ended=partial(self._save_now_and_then, checked))
            recordings += generator.generate(left, advanced)
        self._check.check_generated(requests, recordings)
        self._save(recordings)
        return [self._saved.pop(each.key) for each in requests]
