"""Prompts are drawn in a seeded order, from a log of any size."""

import os
import threading
import tracemalloc
from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eaglekit import EaglekitError, Prompts
from eaglekit.io.text import RunningDigest, digest
from eaglekit.prompts import draw
from eaglekit.prompts.draw import Draw
from eaglekit.prompts.read import stream_prompts
from eaglekit.recording.stages import FIRST_STAGE, stage_ends


def lines(count, padding=""):
    return "".join(f"question {number}{padding}\n" for number in range(count))


def drawn(path, seed=0):
    prompts = Prompts(file=path)
    return Draw(partial(stream_prompts, prompts), seed, is_piped=prompts.is_piped)


def places(conversations):
    return [each.place for each in conversations]


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(draw, "_FIRST_HELD", 4)
    (tmp_path / "log.txt").write_text(lines(100))
    return tmp_path / "log.txt"


def test_a_longer_draw_continues_a_shorter_one_until_it_has_each_prompt_once(log):
    one = drawn(log)
    short, long, whole = (one.first(count) for count in (3, 10, 100))
    assert (short, long) == (whole[:3], whole[:10])
    assert sorted(places(whole)) == [each.index for each in whole] == list(range(100))
    assert all(each.messages[0].text == f"question {each.place}" for each in whole)


def test_the_seed_alone_sets_the_order_and_no_part_of_the_log_is_favoured(log):
    assert places(drawn(log, 7).first(4)) == places(drawn(log, 7).first(4)) != places(drawn(log, 8).first(4))
    quarters = Counter(place // 25 for seed in range(100) for place in places(drawn(log, seed).first(4)))
    assert all(70 < quarters[quarter] < 130 for quarter in range(4))


def test_a_pipe_gives_the_files_draw(log, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[lines(100)], daemon=True).start()
    assert drawn(tmp_path / "pipe").first(50) == drawn(log).first(50)


def test_a_log_may_grow_during_the_run_but_not_change(log):
    expected, growing, rotated = drawn(log).first(50), drawn(log), drawn(log)
    log.write_text(lines(150))
    assert growing.first(50) == expected
    log.write_text(lines(100, "?"))
    with pytest.raises(EaglekitError, match="changed during the run"):
        rotated.first(50)


def test_memory_does_not_grow_with_the_log(log):
    def peak(count):
        log.write_text(lines(count, " and so on" * 200))
        tracemalloc.start()
        drawn(log).first(24)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(4000) < 1.1 * peak(1000)


@given(st.lists(st.text(max_size=3), max_size=5), st.dictionaries(st.integers(0, 200), st.booleans(), max_size=5))
def test_a_running_digest_is_the_digest(items, by_index):
    of_list, of_dict = RunningDigest("[]"), RunningDigest("{}")
    for item in items:
        of_list.add([item])
    for index in sorted(by_index):
        of_dict.add({index: by_index[index]})
    assert (of_list.value, of_dict.value) == (digest(items), digest(by_index))


@given(st.integers(1, 10**7))
def test_stages_grow_and_end_with_the_last_prompt(available):
    *earlier, last = stage_ends(available)
    assert last == available
    assert all(
        FIRST_STAGE <= end < later < 2.6 * end for end, later in zip(earlier, [*earlier[1:], last], strict=False)
    )
