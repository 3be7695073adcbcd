"""The program in a process of its own."""

import itertools
import os
import signal
import subprocess
import sys

_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "shutil.rmtree"}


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


def killed_at(step, home, job):
    """SIGKILL just before the step-th operation on a file under `home`."""
    count = itertools.count()

    def hook(event, arguments):
        if event in _CHANGES and str(home) in str(arguments[:2]) and next(count) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def work():
        sys.addaudithook(hook)
        return job().exit_code

    return wait(forked(work))
