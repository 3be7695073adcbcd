"""The commands in the docs, and the output that is shown under them.

`python -m tests.support.transcripts PAGE...` runs them on the real models, and rewrites that output. The walk-through
also needs a folder `checkpoints` in the working folder, from speculators' trainer.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paths import EXAMPLE, ROOT, SMOLLM2

BLOCK = re.compile(r"^```(?P<language>\w+)\n(?P<text>.*?)^```", re.DOTALL | re.MULTILINE)
_PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def exchanges(text):
    """Of a `console` block: each command, and its output."""
    return _PROMPTED.findall(text)


def file_named_by(text):
    """A block of YAML that the commands use begins with its file's name, as a comment."""
    found = re.match(r"# (\S+\.yaml)\n", text)
    return found and found[1]


def _rewritten(block, folder):
    def output_of(command):
        variables = os.environ | {"TARGET": SMOLLM2, "DRAFT": f"examples/{EXAMPLE.name}"}
        done = subprocess.run(["bash", "-c", command], cwd=folder, env=variables, capture_output=True, text=True)
        return done.stdout.replace(str(folder), "...")

    if name := file_named_by(block["text"]):
        (folder / name).write_text(block["text"])
    if block["language"] != "console":
        return block[0]
    shown = [f"$ {command}\n{output_of(command)}" for command, _ in exchanges(block["text"])]
    return "```console\n" + "".join(shown) + "```"


def rewrite(page):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for each in ("examples", "recipes"):
            shutil.copytree(ROOT / each, folder / each, symlinks=True)
        (folder / "checkpoints").symlink_to(Path("checkpoints").absolute())
        page.write_text(BLOCK.sub(lambda block: _rewritten(block, folder), page.read_text()))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        rewrite(Path(argument))
