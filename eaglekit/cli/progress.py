"""Progress on stderr: bars on a terminal, and lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from threading import Event, Thread
from typing import Any

from eaglekit.progress import Progress, is_announcement

_SECONDS_BETWEEN_LINES = 20.0


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    label: str
    total: float
    done: float
    done_at_start: float  # by a run that was interrupted
    began: float
    advanced: float  # when `done` last grew

    def line(self, now: float) -> str:
        """The time left is at the rate so far. A step that is overdue by that rate has none."""
        counts = f"{self.label}: {int(self.done):,} of {self.total:,.0f}" if self.total > 1 else self.label
        if self.done > self.done_at_start:
            rate = (self.advanced - self.began) / (self.done - self.done_at_start)
            if (left := self.advanced + rate * (self.total - self.done) - now) >= 1:
                return f"{counts}, about {_duration(left)} left"
        return f"{counts}, {_duration(now - self.began)} so far"


class Log:
    """One line as each step begins. `keep_posting` adds the others, so that they come even while nothing finishes."""

    def __init__(self) -> None:
        self._labels: set[str] = set()
        self._step: Step | None = None
        self._began = self._printed = time.monotonic()

    def _print(self, line: str) -> None:
        self._printed = time.monotonic()
        with suppress(OSError):  # whoever reads the log may have gone, which must not end the work
            print(f"{line}\n", end="", file=sys.stderr, flush=True)

    def update(self, label: str, done: float, total: float) -> None:
        if label not in self._labels:
            self._labels.add(label)
            self._print(label if is_announcement(label) else f"{label}...")
        step, now = self._step, time.monotonic()
        if not step or (step.label, step.total) != (label, total) or step.done >= total > done:
            self._step = Step(label=label, total=total, done=done, done_at_start=done, began=now, advanced=now)
        elif done > step.done:
            self._step = replace(step, done=done, advanced=now)

    def keep_posting(self, ended: Event) -> None:
        while not ended.wait(self._printed + _SECONDS_BETWEEN_LINES - time.monotonic()):
            step, now = self._step, time.monotonic()
            if now - self._printed >= _SECONDS_BETWEEN_LINES:
                is_open = step and step.done < step.total
                self._print(step.line(now) if step and is_open else f"Working, {_duration(now - self._began)} so far")


@contextmanager
def _lines() -> Iterator[Progress]:
    log, ended = Log(), Event()
    poster = Thread(target=log.keep_posting, args=[ended], daemon=True)
    poster.start()
    try:
        yield log.update
    finally:
        ended.set()
        poster.join()


@contextmanager
def _bars() -> Iterator[Progress]:
    with ExitStack() as stack:
        bars: list[Any] = []
        tasks: dict[str, Any] = {}

        def update(label: str, done: float, total: float) -> None:
            if not bars:
                from rich import console, progress

                shown = progress.Progress(console=console.Console(stderr=True), transient=True, redirect_stdout=False)
                bars.append(stack.enter_context(shown))
            if is_announcement(label):
                bars[0].console.print(label, markup=False, highlight=False)
                return
            if label not in tasks:
                tasks[label] = bars[0].add_task(label)
            bars[0].update(tasks[label], completed=done, total=total)

        yield update


@contextmanager
def shown_progress() -> Iterator[Progress]:
    with _bars() if sys.stderr.isatty() else _lines() as update:
        yield update
