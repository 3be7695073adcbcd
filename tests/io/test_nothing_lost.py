"""Kills, full disks and runs side by side: inputs stay as they are, and output is whole or absent."""

import itertools
import os
import resource
import shutil
import signal
from dataclasses import replace

import pytest

import eaglekit
from eaglekit import Conversion, Decoding, EaglekitError, Prompts
from eaglekit.io import atomic
from tests.support.layouts import contents
from tests.support.processes import forked, killed_at, wait
from tests.support.recipes import write_recipe
from tests.support.zoo import counters, runtime


def state(path):
    return contents(path) if path.is_dir() else path.read_bytes() if path.exists() else None


@pytest.fixture
def jobs(zoo, pair, tmp_path):
    """Each writes `home/out`."""
    home, prompts = tmp_path / "home", Prompts(file=zoo.prompts, limit=3)
    home.mkdir()
    recipe = write_recipe(
        tmp_path / "r.yaml", draft=pair.draft, target=pair.target, trace=zoo.trace(), output="home/out"
    )
    return home, {
        "convert": lambda: eaglekit.convert(
            pair.draft, home / "out", pair.target, options=Conversion(max_shard_bytes=30000), overwrite=True
        ),
        "record": lambda: eaglekit.record(
            pair.target,
            home / "out",
            prompts=prompts,
            decoding=Decoding(max_new_tokens=2, max_k=1),
            runtime=runtime(batch_size=2),
        ),
        "run": lambda: eaglekit.run(recipe),
    }


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("name", "replacing", "stride"),
    [("convert", False, 2), ("convert", True, 2), ("record", False, 2), ("run", True, 5)],
)
def test_a_kill_at_any_point(jobs, pair, monkeypatch, name, replacing, stride):
    (home, job), inputs = (jobs[0], jobs[1][name]), (state(pair.draft), state(pair.target))
    assert job().passed
    whole = state(home / "out")
    for step in itertools.count(0, 1 if os.environ.get("EAGLEKIT_EXAMPLES") else stride):
        if not replacing:
            atomic.remove(home / "out")
        if (code := killed_at(step, home, job)) == 0:
            break
        assert code == -signal.SIGKILL
        assert state(home / "out") in ((whole,) if replacing else (whole, None))
        assert job().passed
        assert (os.listdir(home), state(home / "out")) == (["out"], whole)
    print(name, "was killed at", step, "points")
    assert step > 15
    assert (state(pair.draft), state(pair.target)) == inputs


def test_an_overlay_left_by_a_kill_does_not_block_the_next_run(zoo, tmp_path):
    pair = zoo.pair("llama", "eagle1-qwen2")
    options = Conversion(kv_heads="target", target_out=tmp_path / "overlay")
    for _ in range(2):
        assert eaglekit.convert(pair.draft, tmp_path / "out", pair.target, options=options).passed
        shutil.rmtree(tmp_path / "out")
    with pytest.raises(EaglekitError, match="already exists"):
        eaglekit.convert(pair.draft, tmp_path / "out", pair.target, options=replace(options, embeddings="copy"))


def test_without_an_atomic_exchange_the_old_output_is_restored(jobs, monkeypatch):
    home, job = jobs[0], jobs[1]["convert"]
    monkeypatch.setattr(atomic.libc, "exchange", lambda *_: False)
    job(), job()
    whole = state(home / "out")
    (work := home / f".out{atomic.WORK_SUFFIX}").mkdir()
    (home / "out").rename(work / "old")  # what a kill between the two renames leaves
    with atomic.staged(home / "out"):
        assert state(home / "out") == whole


@pytest.mark.parametrize("name", ["convert", "record", "run"])
@pytest.mark.parametrize("room", [100, 15000])
def test_a_full_disk(jobs, name, room):
    home, job = jobs[0], jobs[1][name]

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            message = job().findings[0].message
        except EaglekitError as error:
            message = str(error)
        return 2 if "Cannot write" in message else 1

    assert wait(forked(work)) == 2
    assert not (home / "out").exists()
    assert job().passed
    assert os.listdir(home) == ["out"]


@pytest.mark.parametrize("name", ["convert", "record", "run"])
def test_several_at_once_on_one_output(jobs, name):
    home, job = jobs[0], jobs[1][name]
    job()
    whole = state(home / "out")
    atomic.remove(home / "out")
    assert [wait(pid) for pid in [forked(lambda: job().exit_code) for _ in range(4)]] == [0] * 4
    assert (os.listdir(home), state(home / "out")) == (["out"], whole)


def test_without_overwrite_only_one_of_several_wins(pair, tmp_path):
    def work():
        try:
            return eaglekit.convert(pair.draft, tmp_path / "out", pair.target).exit_code
        except EaglekitError:
            return 2

    assert sorted(wait(pid) for pid in [forked(work) for _ in range(4)]) == [0, 2, 2, 2]
    assert os.listdir(tmp_path) == ["out"]


def test_several_at_once_on_one_cache(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    expected = counters(zoo.validate(pair))

    def work():
        report = zoo.validate(pair, options={"runtime": runtime(cache=True)})
        return 9 if counters(report) != expected else report.trace.reused

    assert sorted(wait(pid) for pid in [forked(work) for _ in range(3)]) == [0, 1, 1]
    assert len(os.listdir(tmp_path / "traces")) == 1


def test_an_output_may_not_touch_an_input(cli, zoo, pair, tmp_path):
    draft, target = (
        shutil.copytree(pair.draft, tmp_path / "in" / "draft"),
        shutil.copytree(pair.target, tmp_path / "target"),
    )
    (tmp_path / "link").symlink_to(draft)
    prompts, before = shutil.copy(zoo.prompts, tmp_path / "p.jsonl"), (state(draft), state(target))
    convert, out = ("convert", "--target", target, "--overwrite", draft), tmp_path / "out"
    for arguments in [
        *(
            (*convert, place)
            for place in (draft, draft / "sub", draft.parent, target, tmp_path / "link", tmp_path / "link" / "sub")
        ),
        (*convert, out, "--target-out", target / "sub"),
        (*convert, out, "--target-out", out / "sub"),
        ("inspect", draft, "--output", draft / "config.json"),
        ("record", "--target", target, "--out", target / "model.safetensors"),
        ("record", "--target", target, "--prompts", prompts, "--out", prompts),
        ("diagnose", "--target", target, "--draft", draft, "--write-recipe", draft / "config.json"),
    ]:
        result = cli(*arguments)
        assert (result.code, "EK004" in result.err) == (2, True), arguments
    assert (state(draft), state(target)) == before
