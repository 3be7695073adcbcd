"""The program as a program: start-up, terminals, pipes and signals."""

import contextlib
import os
import pty
import signal
import subprocess

import pytest

import eaglekit
from tests.support import processes

COMMANDS = ("inspect", "check", "convert", "validate", "record", "diagnose", "run", "explain", "schema", "cache")


def test_static_commands_never_import_torch(pair, tmp_path):
    blocked = "import sys; sys.modules.update(torch=None, transformers=None, compressed_tensors=None)"
    target = ("--target", pair.target)
    for arguments in (
        ["--help"],
        ["inspect", pair.draft],
        ["check", pair.draft, *target],
        ["convert", pair.draft, tmp_path / "out", *target],
    ):
        done = processes.run(*arguments, before=blocked)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples(cli, name):
    assert "Examples:" in cli(name, "--help").out


@pytest.mark.parametrize(
    "flags",
    [
        ("-k", "0"),
        ("--taps", "a,b"),
        ("--tree", "3,2"),
        ("--tree", "2,2,99"),
        ("--engine", "tgi"),
        ("--device", "tpu"),
        ("--from", "nothing"),
        ("--set", "colour=red"),
        ("--set", "head=mine"),
        ("--set", "fc_order=0,0,1"),
        ("--top-p", "2"),
        ("--rope-scaling", "yarn"),
        ("--live", "--server", "x"),
        ("--report", "a.pdf"),
        ("--limit", "0"),
    ],
    ids=" ".join,
)
def test_bad_options_exit_2_with_one_json_object(cli, pair, flags):
    result = cli("validate", "--target", pair.target, "--draft", pair.draft, "--format", "json", *flags)
    assert (result.code, result.json["findings"][0]["code"]) == (2, "EK001")


def test_output_goes_to_the_file(cli, pair, tmp_path):
    result = cli("inspect", pair.draft, "--format", "markdown", "--output", tmp_path / "new" / "a.md")
    assert (tmp_path / "new" / "a.md").read_text().startswith("## eaglekit inspect: passed")
    assert result.out.startswith("inspect: passed\n")


def test_explain(cli):
    assert cli("explain", "ek404").out == cli("explain", "engine-taps").out
    assert eaglekit.explain("EK404")[0].fix in cli("explain", "EK404").words
    assert len(cli("explain", "--format", "json").json["rules"]) == len(eaglekit.Code)
    assert cli("explain", "EK999").code == 2


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    env = {name: value for name, value in processes.environment(TERM="xterm").items() if "COLOR" not in name}
    with subprocess.Popen(processes.command(*arguments), stdout=theirs, stderr=theirs, env=env | environment):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown.decode()


@pytest.mark.slow
def test_terminals(zoo, pair):
    assert "\x1b[33m" in on_a_terminal("inspect", pair.draft)
    narrow = on_a_terminal("inspect", pair.draft, NO_COLOR="1", COLUMNS="40")
    assert "\x1b[33m" not in narrow
    breakable = [line for line in narrow.splitlines() if " " in line and not line.startswith("eaglekit ")]
    assert max(len(line) for line in breakable if "\x1b" not in line) <= 40
    assert "━" in on_a_terminal("validate", "--trace", zoo.trace(), "--draft", pair.draft)


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_closed_pipe_and_a_plain_locale(pair, format):
    arguments = processes.command("inspect", pair.draft, "--format", format)
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=processes.environment()
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert processes.run("inspect", pair.draft, "--format", format, env={"PYTHONIOENCODING": "ascii"}).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing(pair, tmp_path, number):
    before = "import os, signal; signal.signal(2, signal.default_int_handler)\n"
    before += f"os.fsync = lambda _: signal.raise_signal({int(number)})"
    done = processes.run("convert", pair.draft, tmp_path / "out", "--target", pair.target, before=before)
    assert (done.returncode, "Traceback" in done.stderr, os.listdir(tmp_path)) == (128 + number, False, [])


@pytest.mark.slow
def test_nothing_follows_the_result(zoo, pair):
    """transformers imports triton where that is installed, whose bindings complain of objects left at the exit."""
    done = processes.run("validate", pair.draft, "--target", pair.target, "--prompts", zoo.prompts, "--no-cache")
    assert done.stderr.splitlines()[-1] == "Replaying..."


def test_shell_completion():
    done = processes.run(
        env={"_EAGLEKIT_COMPLETE": "complete_bash", "COMP_WORDS": "eaglekit validate --li", "COMP_CWORD": "2"}
    )
    assert sorted(done.stdout.split()) == ["--limit", "--live"]


def test_the_api_is_all_there():
    assert all(getattr(eaglekit, name) for name in eaglekit.__all__)
    assert callable(eaglekit.convert) and callable(eaglekit.diagnose)
