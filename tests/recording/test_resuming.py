"""A recording that is interrupted in the middle of a batch keeps the answers that have ended."""

import os
import signal
import sys

import pytest
import torch

import eaglekit
from eaglekit import Prompts
from eaglekit.cli.main import main
from eaglekit.recording import recorder
from eaglekit.target.generate import saving
from eaglekit.target.generate.generator import Generator
from tests.support import processes
from tests.support.zoo import counters, runtime, write_log, write_prompts

LIMITS = (4, 8, 12, 16, 20, 24)


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """Prompts whose answers end one after the other, and are stored at once."""
    monkeypatch.setattr(saving, "_SECONDS_BETWEEN_PARTS", 0)
    records = ({"prompt": "abcdef"[: count // 4], "max_tokens": count, "ignore_eos": True} for count in LIMITS)
    return write_prompts(tmp_path / "uneven.jsonl", records)


@pytest.fixture
def stored(monkeypatch):
    """The prompts' numbers, as they are stored."""
    seen, add_part = [], recorder.add_part

    def noting(folder, recordings, **options):
        add_part(folder, recordings, **options)
        seen.extend(each.answer.conversation for each in recordings)

    monkeypatch.setattr(recorder, "add_part", noting)
    return seen


def interrupted(words, number, parts):
    """The program's exit code, if the signal comes when so many parts are stored."""

    def work():
        add_part, added = recorder.add_part, []

        def then_signal(*given, **options):
            added.append(add_part(*given, **options))
            if len(added) == parts:
                os.kill(os.getpid(), number)

        recorder.add_part, sys.argv = then_signal, ["eaglekit", *map(str, words)]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            main()
        except SystemExit as ended:
            return ended.code

    return processes.wait(processes.forked(work))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.parametrize("command", ["record", "validate"])
def test_generated_answers(cli, pair, uneven, stored, tmp_path, monkeypatch, command, number):
    """The cache's limit is below what is left there. The self-check's sample, the first and the last, is not stored."""
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("EAGLEKIT_CACHE_LIMIT", "1KB")
    words = [command, pair.draft, "--target", pair.target, "--prompts", uneven, "--device", "cpu", "--format", "json"]
    words += ["--out", tmp_path / "t"] if command == "record" else []
    assert interrupted(words, number, parts=3) in (128 + number, -number)
    assert cli(*words).json["trace"]["requests"] == 6
    assert sorted(stored) == [0, 4, 5]


def test_streamed_logged_answers(cli, zoo, pair, stored, tmp_path):
    log = write_log(tmp_path / "log.jsonl", zoo.trace())
    words = ["--target", pair.target, "--prompts", log, "--answers", "logged", "--device", "cpu", "--format", "json"]
    recording = ["record", *words, "--out", tmp_path / "t", "--max-memory", "cpu=1KB", "--batch-size", 2]
    stored.clear()
    assert interrupted(recording, signal.SIGKILL, parts=2) == -signal.SIGKILL
    assert (cli(*recording).code, len(stored)) == (0, 2)
    resumed, whole = (cli("validate", pair.draft, *words, *more) for more in (["--trace", tmp_path / "t"], []))
    assert resumed.json["acceptance"] == whole.json["acceptance"]


def test_no_answer_is_stored_twice_when_memory_runs_out(zoo, pair, uneven, stored, monkeypatch):
    def measured():
        return counters(eaglekit.validate(pair.target, pair.draft, prompts=Prompts(file=uneven), runtime=runtime()))

    expected, advance, failures = measured(), Generator._advance, [torch.OutOfMemoryError]

    def failing_once(self, *given):
        if len(stored) == 2 and failures:
            raise failures.pop()
        advance(self, *given)

    stored.clear()
    monkeypatch.setattr(Generator, "_advance", failing_once)
    assert (measured(), sorted(stored), failures) == (expected, list(range(6)), [])
