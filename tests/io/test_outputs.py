"""No file that eaglekit did not write, or that has changed since, is ever changed or removed."""

import errno
import itertools
import json
import os
import random
import re
import shutil
import stat
from pathlib import Path

import pytest
import typer.main

import eaglekit
from eaglekit.cli.main import app
from eaglekit.report.formats.card import REPORT_FILES
from tests.support.paths import RELEASE
from tests.support.processes import killed_at
from tests.support.recipes import write_recipe
from tests.support.zoo import counters, runtime

CONVERT = ("convert", "eagle3", "out", "--target", "target", "--overwrite")
JOB = {"draft": "./eagle3", "target": "./target", "trace": "greedy.trace", "runtime": {"device": "cpu"}}
THEIRS = {".git/HEAD": "ref: refs/heads/main", ".git/objects/ab/cd": "blob", "README.md": "Mine", "notes/a.txt": "a"}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with a target, drafters, traces and earlier outputs."""
    folder = shutil.copytree(RELEASE, tmp_path / "home", ignore=shutil.ignore_patterns("commands"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "cache"))
    return folder


def snapshot(folder):
    """Every file and link, with its permissions."""
    paths = [Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files)]
    return {
        path.relative_to(folder).as_posix(): (
            os.readlink(path) if path.is_symlink() else path.read_bytes(),
            path.lstat().st_mode,
        )
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def is_kept(name, before, after, command):
    """`run` may add metadata and its section to a model card. Nothing else of the user's may change."""
    if command != "run" or not name.endswith("README.md") or not after or after == before:
        return after == before
    return (their_words(after[0]), after[1]) == (their_words(before[0]), before[1])


def their_words(card):
    return re.sub(rb"\A---\n.*?\n---\n|<!-- eaglekit:begin.*?eaglekit:end -->", b"", card, flags=re.DOTALL).split()


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("command", ["convert", "run"])
def test_what_people_keep_in_an_output_is_kept(cli, home, command):
    assert cli(*CONVERT, "--max-shard-size", "20KB").code == 0
    fill(home / "out", THEIRS)
    (home / "out" / "latest").symlink_to("notes")
    job = JOB | {"draft": "../eagle3", "target": "../target", "trace": "../greedy.trace"}
    write_recipe(home / "out" / "r.yaml", **job, output=".", convert={"dtype": "bfloat16"})
    before, identity = snapshot(home / "out"), os.stat("out").st_ino
    result = cli("run", "out/r.yaml") if command == "run" else cli(*CONVERT, "--recipe", "out/r.yaml")
    assert (result.code, "README.md is kept" in result.words) == (0, command == "convert"), result.text
    after, theirs = snapshot(home / "out"), {*THEIRS, "latest", "r.yaml"}
    reports = set(REPORT_FILES.values()) if command == "run" else set()
    assert after.keys() == theirs | reports | {"config.json", "model.safetensors", "eaglekit-manifest.json"}
    assert all(is_kept(name, before[name], after[name], command) for name in theirs)
    assert eaglekit.inspect("out").drafter.values["dtype"].value == "bfloat16"
    assert os.stat("out").st_ino == identity  # a shell that stands in it still does


def test_a_folder_without_checksums_is_the_users(cli, home):
    shutil.copytree("converted", "out")
    before = snapshot(home)
    result = cli(*CONVERT)
    assert ("--overwrite" in CONVERT, result.code, "no checksums" in result.err) == (True, 2, True)
    assert snapshot(home) == before


def test_an_unedited_model_card_follows_its_source(cli, home):
    for text in ("First", "Second"):
        (home / "eagle3" / "README.md").write_text(text)
        assert cli(*CONVERT).code == 0
        assert (home / "out" / "README.md").read_text() == text


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "eaglekit-manifest.json", "model.safetensors.index.json"]
)
def test_a_changed_or_foreign_file_in_the_way_is_named(cli, home, name):
    cli(*CONVERT)
    path = home / "out" / name
    content = path.read_bytes() if path.exists() else b"{}"
    path.write_bytes(content.replace(b'"launch"', b'"mine"') if "manifest" in name else content[:-1] + b"\7")
    before = snapshot(home)
    result = cli(*CONVERT)
    assert (result.code, f"holds {name}" in result.err, snapshot(home)) == (2, True, before)


def test_an_overlay_keeps_what_people_added(cli, home):
    flags = ("convert", "eagle1", "out", "--target", "target", "--kv-heads", "target", "--target-out", "overlay")
    assert cli(*flags).code == 0
    fill(home / "overlay", THEIRS)
    before = snapshot(home)
    assert (cli(*flags, "--overwrite").code, snapshot(home)) == (0, before)


def test_a_manifest_cannot_name_a_file_elsewhere(cli, home):
    cli(*CONVERT)
    manifest = json.loads((home / "out" / "eaglekit-manifest.json").read_text())
    manifest["files"] = manifest.get("files", {}) | {"../eagle3/README.md": manifest.get("files", {}).get("README.md")}
    (home / "out" / "eaglekit-manifest.json").write_text(json.dumps(manifest))
    cli(*CONVERT)
    assert (home / "eagle3" / "README.md").exists()


def test_without_hard_links_nothing_is_lost_either(cli, home, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "no hard links here")

    cli(*CONVERT)
    fill(home / "out", THEIRS)
    before = snapshot(home / "out")
    monkeypatch.setattr(os, "link", refuse)
    assert cli(*CONVERT, "--dtype", "bfloat16").code == 0
    assert all(snapshot(home / "out")[name] == before[name] for name in THEIRS)


@pytest.mark.slow
def test_a_kill_leaves_their_files_and_one_whole_drafter(home):
    def convert(dtype):
        return eaglekit.convert(
            "eagle3", home / "out", "target", options=eaglekit.Conversion(dtype=dtype), overwrite=True
        )

    convert("float16")
    fill(home / "out", THEIRS)
    new, old = ((convert(dtype), snapshot(home / "out"))[1] for dtype in ("bfloat16", "float16"))
    seen = []
    for step in itertools.count(0, 1 if os.environ.get("EAGLEKIT_EXAMPLES") else 2):
        if killed_at(step, home, lambda: convert("bfloat16")) == 0:
            break
        seen.append([old, new].index(snapshot(home / "out")))
        assert convert("float16").passed
        assert snapshot(home / "out") == old
    assert set(seen) == {0, 1}
    assert all(name in new for name in THEIRS)


def _edit(name, change):
    return lambda: Path(name).write_bytes(change(Path(name).read_bytes()))


def _recipe(**values):
    return lambda: write_recipe(Path("r.yaml"), **JOB | values)


def _nothing():
    pass


_DIAGNOSE = "diagnose --trace greedy.trace --draft eagle3"
# What is set up, and the command that must then be refused.
CONFLICTS = {
    "a recipe's baseline": (_nothing, "run recipe.yaml --report baseline.json"),
    "a recipe's trace": (_nothing, "run recipe.yaml --output greedy.trace"),
    "a recipe's drafter": (_nothing, "run recipe.yaml --report eagle3/config.json"),
    "a recipe's output": (_nothing, "run recipe.yaml --report published/config.json"),
    "a broken recipe's baseline": (_edit("recipe.yaml", lambda t: t + b"["), "run recipe.yaml --report baseline.json"),
    "a weights file's config": (_nothing, "inspect eagle3/model.safetensors --report eagle3/config.json"),
    "a companion yet to be": (_nothing, "inspect eagle3/model.safetensors --report eagle3/hf_quant_config.json"),
    "a release recipe": (_nothing, f"{_DIAGNOSE} --write-recipe recipe.yaml"),
    "an edited repair": (_edit("repair.yaml", lambda t: t + b"# mine\n"), f"{_DIAGNOSE} --write-recipe repair.yaml"),
    "an edited report": (_edit("run.md", lambda t: t + b"\nMine.\n"), "inspect eagle3 --report run.md"),
    "someone's file": (_nothing, "inspect eagle3 --report interface.json"),
    "someone's file, by explain": (_nothing, "explain --output recipe.yaml"),
    "someone's file, by schema": (_nothing, "schema recipe --output prompts.jsonl"),
    "two formats in one file": (_nothing, "inspect eagle3 --report r.json --output r.json"),
    "a report on the overlay": (_nothing, "convert eagle1 new --target target --target-out o.json --report o.json"),
    "nested outputs": (_recipe(drafters=[{"output": "out/sglang"}, {"output": "out"}]), "run r.yaml"),
    "an output on another's draft": (_recipe(drafters=[{"output": "converted"}, {"draft": "converted"}]), "run r.yaml"),
    "an output on a draft yet to be": (_recipe(drafters=[{"output": "new"}, {"draft": "new"}]), "run r.yaml"),
    "an overlay in another's output": (
        _recipe(drafters=[{"output": "new"}, {"convert": {"target_out": "new/target"}}]),
        "run r.yaml",
    ),
    "under a file": (_nothing, "validate --target target --draft eagle3 --report recipe.yaml/r.json"),
    "a name too long": (_nothing, f"validate --target target --draft eagle3 --report {'r' * 300}.json"),
    "a loop of links": (
        lambda: os.symlink("r.json", "r.json"),
        "validate --target target --draft eagle3 --report r.json",
    ),
}


@pytest.mark.parametrize("name", CONFLICTS)
def test_a_conflict_is_refused_before_any_work(cli, home, name):
    prepare, command = CONFLICTS[name]
    prepare()
    before = snapshot(home)
    result = cli(*command.split())
    assert (result.code, "EK004" in result.err) == (2, True), result.text
    assert "..." not in result.err  # no stage of the work was announced
    assert snapshot(home) == before


WRITERS = {
    **{f"r.{suffix}": "inspect eagle3 --report" for suffix in ("txt", "md", "xml", "sarif", "html", "json")},
    "rules.txt": "explain --output",
    "schema.json": "schema report --output",
    "r.yaml": f"{_DIAGNOSE} --write-recipe",
    "r.gguf": "convert eagle3 --target target --engine llamacpp --out",
    "r.trace": "record --target target --limit 1 --max-new-tokens 2 --out",
}


@pytest.mark.parametrize("file", WRITERS)
def test_only_an_unchanged_file_of_eaglekits_is_replaced_without_overwrite(cli, home, file):
    command, path = [*WRITERS[file].split(), file], Path(file)
    code = 2 if file == "r.yaml" else 0  # the trace has too few prompts to decide, which the recipe says
    assert [("--overwrite" in each.err, each.code) for each in (cli(*command), cli(*command))] == [(False, code)] * 2
    written = path.read_bytes()
    middle = len(written) // 2
    for theirs in (written[:middle] + b"\7" + written[middle + 1 :], written + b"\n", b"notes\nvalidate: passed\n"):
        path.write_bytes(theirs)
        before = snapshot(home)
        result = cli(*command)
        assert (result.code, "--overwrite" in result.err, snapshot(home)) == (2, True, before)
    assert (cli(*command, "--overwrite").code, path.read_bytes()) == (code, written)


@pytest.mark.parametrize("suffix", ["json", "html", "md", "xml", "sarif", "txt"])
def test_a_run_that_measured_nothing_keeps_a_measurement(cli, home, suffix):
    path, validate = Path(f"r.{suffix}"), ("validate", "--trace", "greedy.trace", "--device", "cpu", "--report")
    assert cli(*validate, path, "./typo").code == 2
    assert cli(*validate, path, "eagle1", "--as-trained").code == cli(*validate, path, "eagle3", "-k", 2).code == 0
    measurement = path.read_bytes()
    assert b"eagle3" in measurement
    for command in ((*validate, path, "./typo"), ("check", "eagle3", "--target", "target", "--report", path)):
        result = cli(*command)
        assert (result.code, "holds a measurement" in result.err, path.read_bytes()) == (2, True, measurement)
    assert (cli(*validate, path, "./typo", "--overwrite").code, b"typo" in path.read_bytes()) == (2, True)


def test_one_kind_of_output_does_not_replace_another(cli, home):
    for file in ("r.yaml", "r.gguf", "r.trace"):
        cli(*WRITERS[file].split(), file)  # `diagnose` is undecided on so few prompts, and still writes
        assert Path(file).is_file()
        before = snapshot(home)
        result = cli("validate", "eagle3", "--trace", "greedy.trace", "--output", file)
        assert (result.code, "another kind" in result.err, snapshot(home)) == (2, True, before)


def test_a_trace_is_replaced_only_by_one_that_holds_all_it_did(cli, home):
    def record(*flags):
        result = cli("record", "--target", "target", "--max-new-tokens", 2, "--out", "t", "--format", "json", *flags)
        return result.json["trace"]["reused"] if result.code == 0 else result.json["findings"][0]["code"]

    assert record("--limit", 2, "--taps", "1") is False
    assert record("--limit", 2, "--taps", "1,2") is False
    before = snapshot(home)
    assert record("--limit", 2, "--taps", "2") is True
    for other in (("--limit", 1, "--taps", "1,2"), ("--limit", 2, "--taps", "3"), ("--limit", 2, "--seed", 1)):
        assert record(*other) == "EK004"
    assert snapshot(home) == before
    assert record("--limit", 1, "--taps", "1,2", "--overwrite") is False


def test_a_failed_runs_report_may_lie_in_its_output_folder(cli, home):
    write_recipe(Path("r.yaml"), **JOB, output="out", gates={"min_acceptance_length": 3.9})
    assert cli("run", "r.yaml", "--report", "out/report.json").code == 1
    write_recipe(Path("r.yaml"), **JOB, output="out")
    assert cli("run", "r.yaml", "--report", "out/report.json").code == 0
    assert json.loads(Path("out/report.json").read_text())["passed"]


def test_a_link_is_written_through_and_permissions_are_kept(cli, home):
    os.symlink("baseline.json", "link.json")
    os.chmod("baseline.json", 0o600)
    assert cli("inspect", "eagle3", "--report", "link.json", "--overwrite").code == 0
    assert os.readlink("link.json") == "baseline.json"
    assert json.loads(Path("baseline.json").read_text())["command"] == "inspect"
    assert stat.S_IMODE(os.stat("baseline.json").st_mode) == 0o600


def test_a_report_that_fails_late_does_not_cost_the_measurement(cli, home, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    result = cli("validate", "--trace", "greedy.trace", "--draft", "eagle3", "--report", "r.json")
    assert (result.code, "Cannot write" in result.err, "Acceptance length" in result.out) == (2, True, True)


def test_a_read_only_cache_over_its_limit(zoo, pair, tmp_path, monkeypatch):
    """Permissions do not stop root, so the refusal is put where the system would give it."""
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    expected = counters(zoo.validate(pair, options={"runtime": runtime(cache=True)}))
    mkdir = os.mkdir

    def read_only(path, *arguments, **options):
        if str(tmp_path) in str(path):
            raise OSError(errno.EROFS, "Read-only file system", path)
        mkdir(path, *arguments, **options)

    monkeypatch.setenv("EAGLEKIT_CACHE_LIMIT", "1")
    monkeypatch.setattr(os, "mkdir", read_only)
    assert counters(zoo.validate(pair, options={"runtime": runtime(cache=True)})) == expected


def test_every_path_parameter_has_a_role():
    from eaglekit.cli import destinations

    roles = {*destinations.MODELS, *destinations.FILES, *destinations.OUTPUTS, "output", "report"}
    for command in typer.main.get_command(app).commands.values():
        paths = {
            each.name
            for each in command.params
            if each.metavar in ("FILE", "DIR", "OUT", "RECIPE", "REPORT", "DRAFT", "TARGET")
        }
        assert paths <= roles


COMMANDS = (
    "inspect eagle3/model.safetensors --report {file}",
    "check eagle3 --target target --output {any}",
    "convert eagle3 {any} --target target --report {file}",
    "convert eagle3 {any} --target target --overwrite",
    "convert eagle3 {folder} --target target --overwrite --dtype bfloat16",
    "convert {folder} {any} --target target --engine llamacpp",
    "convert {folder} {folder} --target target --overwrite --engine llamacpp",
    "convert eagle1 {folder} --target target --kv-heads target --target-out {folder} --overwrite",
    "validate --trace greedy.trace --draft eagle3 --baseline {file} --report {file}",
    "record --target target --limit 1 --max-new-tokens 2 --out {any}",
    "diagnose --trace greedy.trace --draft eagle3 --write-recipe {any}",
    "run fleet.yaml --report {file}",
    "run fleet.yaml",
    "explain --output {any}",
)
FOLDERS = ("out", "out/inner", "new", "link", "link/inner", "notes", "eagle3", "target", ".", "out/../out", "OUT")
NAMES = ("config.json", "README.md", "report.json", "model.safetensors", "model.gguf", "recipe.yaml", ".git/HEAD")


@pytest.mark.quick(2)
@pytest.mark.parametrize("seed", range(int(os.environ.get("EAGLEKIT_EXAMPLES", "0")) // 10 or 12))
def test_whatever_the_commands_and_paths_no_file_of_theirs_changes(cli, home, seed):
    """The user and eaglekit take turns in one folder. A file is the user's from when they last wrote it."""
    choose = random.Random(seed).choice
    places = {
        "folder": lambda: choose([*FOLDERS, "out", "out", "link"]),
        "file": lambda: os.path.join(choose(FOLDERS), choose(NAMES[:3])),
        "any": lambda: os.path.join(choose(FOLDERS), choose(["", *NAMES])),
    }
    os.symlink("out", "link")
    fill(home / "notes", {"README.md": "Mine"})
    released = ("converted", "published", "run.", "baseline", "repair", "greedy", "sampled")
    theirs = {name: held for name, held in snapshot(home).items() if not name.startswith(released)}
    cli(*CONVERT)
    for turn in range(25):
        path = Path(
            choose(["out", "out", "new", "notes"]),
            choose([*NAMES, *NAMES[1:3], NAMES[-1]] if turn > 8 else [NAMES[1], NAMES[-1]]),
        )
        if turn % 3 == 0 and not path.is_dir() and not path.is_symlink() and not any(p.is_file() for p in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(f"\nThe user's words, turn {turn}.".encode())
            theirs[path.as_posix()] = snapshot(home)[path.as_posix()]
        write_recipe(Path("fleet.yaml"), **JOB, drafters=[{"output": places["folder"]()} for _ in range(2)])
        theirs["fleet.yaml"] = snapshot(home)["fleet.yaml"]
        words = [places[word[1:-1]]() if word[0] == "{" else word for word in choose(COMMANDS).split()]
        result = cli(*words)
        now = snapshot(home)
        changed = [name for name, held in theirs.items() if not is_kept(name, held, now.get(name), words[0])]
        assert changed == [], (words, result.text)
        theirs = {name: now[name] for name in theirs}
