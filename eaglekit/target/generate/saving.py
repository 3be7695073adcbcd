"""Answers are stored as they end, and the tokens of those under way, so that an interrupted run loses little."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from eaglekit.progress import Advanced
from eaglekit.target.check.sample import SelfCheck
from eaglekit.target.encode.encoder import Request
from eaglekit.target.generate.begun import Begun, begun_of, read_begun, resumed, write_begun
from eaglekit.target.generate.generator import Generator
from eaglekit.trace.records import Recording, RequestKey

_SECONDS_BETWEEN_PARTS = 5.0


class Saver:
    """Those that the self-check will take wait for it. So a run that resumes cannot leave that check out."""

    def __init__(
        self, generator: Generator, check: SelfCheck, keep: Callable[[Sequence[Recording]], None], begun_file: Path
    ) -> None:
        self._generator, self._check, self._keep = generator, check, keep
        self._begun_file, self._begun = begun_file, read_begun(begun_file)
        self._saved: dict[RequestKey, Recording] = {}  # of waves that have not ended, as when memory ran out
        self._saved_at = time.monotonic()

    def _save(self, recordings: Sequence[Recording]) -> None:
        if new := {each.answer.key: each for each in recordings if each.answer.key not in self._saved}:
            self._keep(list(new.values()))
            self._saved |= new
            self._begun = {key: begun for key, begun in self._begun.items() if key not in new}

    def _save_now_and_then(
        self, checked: set[RequestKey], ended: Sequence[Recording], under_way: Iterable[tuple[Request, Begun]]
    ) -> None:
        """A prompt with images is what its processor gives, and takes no further tokens."""
        if time.monotonic() - self._saved_at < _SECONDS_BETWEEN_PARTS:
            return
        self._save([each for each in ended if each.answer.key not in checked])
        self._begun |= {request.key: begun for request, begun in under_way if not request.images}
        write_begun(self._begun_file, self._begun)
        self._saved_at = time.monotonic()

    def answer(self, requests: Sequence[Request], advanced: Advanced) -> list[Recording]:
        recordings = [self._saved[each.key] for each in requests if each.key in self._saved]
        if left := [resumed(each, self._begun.get(each.key)) for each in requests if each.key not in self._saved]:
            checked = {each.key for each in self._check.sample(requests)}
            limits = self._generator.limits
            limits = replace(limits, room=limits.room - min(len(begun_of(each).tokens) for each in left))
            generator = replace(self._generator, limits=limits, stepped=partial(self._save_now_and_then, checked))
            recordings += generator.generate(sorted(left, key=lambda each: len(each.tokens)), advanced)
        self._check.check_generated(requests, recordings)
        self._save(recordings)
        return [self._saved.pop(each.key) for each in requests]
