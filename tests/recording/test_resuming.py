"""A recording that is interrupted in the middle of a batch goes on from there."""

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
from eaglekit.target.generate.begun import Begun, read_begun, write_begun
from eaglekit.target.generate.generator import Generator
from tests.support import processes
from tests.support.zoo import TEXTS, assert_close, counters, recorded, runtime, write_log, write_prompts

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


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    ("family", "sampling"),
    [
        ("llama", {}),
        ("llama", {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2}),
        ("gemma3", {"stop": ["zz"]}),
        ("hybrid", {"temperature": 0.7}),
    ],
    ids=str,
)
def test_answers_under_way_go_on_from_their_last_token(zoo, tmp_path, monkeypatch, family, sampling):
    """Through two interruptions, and with no answer that has ended."""
    monkeypatch.setattr(saving, "_SECONDS_BETWEEN_PARTS", 0)
    records = ({"prompt": text, "max_tokens": 20, "ignore_eos": True, **sampling} for text in TEXTS[:3])
    prompts, advance, steps = Prompts(file=write_prompts(tmp_path / "p.jsonl", records)), Generator._advance, []

    def record(name, *, most_steps=99):
        def counted(self, *given):
            if len(steps) == most_steps:
                raise KeyboardInterrupt
            steps.append(advance(self, *given))

        steps.clear()
        monkeypatch.setattr(Generator, "_advance", counted)
        return recorded(zoo.target(family)[1], tmp_path / name, prompts, decoding=eaglekit.Decoding())

    whole, all_steps = record("whole"), len(steps)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            record("resumed", most_steps=3)
    assert [each.stat().st_mode & 0o77 for each in tmp_path.rglob("begun.npz")] == [0]
    for found, expected in zip(record("resumed").recordings, whole.recordings, strict=True):
        assert (found.answer, found.tokens.array().tolist()) == (expected.answer, expected.tokens.array().tolist())
        assert_close(found.hidden_states.array(), expected.hidden_states.array())
        if "temperature" in sampling:
            assert_close(found.probabilities.array(), expected.probabilities.array())
    assert len(steps) <= all_steps - 6


def test_a_damaged_file_of_begun_answers_is_ignored(tmp_path):
    path, answers = tmp_path / "begun.npz", {(3, 1): Begun([7, 8, 9], [0.5, 1.0, 0.25]), (4, 0): Begun([1], [1.0])}
    write_begun(path, answers)
    whole = path.read_bytes()
    assert read_begun(path) == answers
    for damaged in (b"", whole[:-30], whole.replace(b"\x07\0\0\0\x08", b"\x06\0\0\0\x08")):
        path.write_bytes(damaged)
        assert read_begun(path) == {}
