"""The program in a process of its own."""

import os
import subprocess
import sys


def command(*arguments, before=""):
    """`before` is Python that runs first in that process."""
    return [sys.executable, "-c", f"{before}\nfrom eaglekit.cli.main import main\nmain()", *map(str, arguments)]


def environment(**changes):
    return {name: value for name, value in os.environ.items() if name != "EAGLEKIT_DEBUG"} | changes


def run(*arguments, before="", env=None, **options):
    return subprocess.run(
        command(*arguments, before=before),
        env=environment(**env or {}),
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def forked(function):
    """Run in a child that has this process's imports already. Gives its id."""
    if pid := os.fork():
        return pid
    code = 70
    try:
        code = function() or 0
    finally:
        os._exit(code)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
