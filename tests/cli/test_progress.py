"""Progress in a log."""

import time

import pytest

from eaglekit.cli import progress
from eaglekit.cli.progress import Log, shown_progress
from eaglekit.progress import announce


@pytest.fixture
def line_after(monkeypatch):
    """The line at some time, after updates that each come at their own."""

    def run(now, *updates):
        log = Log()
        for moment, *update in updates:
            monkeypatch.setattr(progress.time, "monotonic", lambda moment=moment: moment)
            log.update(*update)
        return log._step.line(now)

    return run


def test_the_time_left_follows_the_rate_so_far(line_after):
    updates = [(0, "Recording", 0, 1000), (600, "Recording", 100.5, 1000)]
    assert line_after(620, *updates) == "Recording: 100 of 1,000, about 1 h 29 min left"
    assert line_after(6000, *updates) == "Recording: 100 of 1,000, 1 h 40 min so far"
    assert line_after(30, updates[0]) == "Recording: 0 of 1,000, 30 s so far"
    assert line_after(120, (0, "Loading the target", 0, 1)) == "Loading the target, 2 min so far"


def test_what_was_done_before_is_not_in_the_rate(line_after):
    resumed = [(0, "Recording", 90, 100), (50, "Recording", 95, 100)]
    assert line_after(50, *resumed) == "Recording: 95 of 100, about 50 s left"
    again = [(0, "Replaying", 8, 8), (100, "Replaying", 2, 8), (110, "Replaying", 4, 8)]
    assert line_after(110, *again) == "Replaying: 4 of 8, about 20 s left"


def wait_for(capsys, text):
    seen, deadline = "", time.monotonic() + 20
    while text not in seen:
        assert time.monotonic() < deadline, seen
        out, err = capsys.readouterr()
        assert not out
        seen += err
        time.sleep(0.01)


def test_lines_come_while_nothing_finishes(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.02)
    with shown_progress() as update:
        wait_for(capsys, "Working, ")
        update("Recording", 3, 80)
        wait_for(capsys, "Recording: 3 of 80, ")


def test_a_short_run_names_each_step_once(capsys):
    with shown_progress() as update:
        announce(update, "It takes 2 GB.")
        for done in range(3):
            update("Recording", done, 2)
    assert capsys.readouterr() == ("", "It takes 2 GB.\nRecording...\n")
