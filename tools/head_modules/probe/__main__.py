"""Print, as JSON, what one release makes of each family's head. It runs in the engine's Python.

usage: python -m tools.head_modules.probe ENGINE OUT [--source DIR] [--lists FILE] [--family KEY]...
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from tools.head_modules.probe import questions, standins
from tools.head_modules.probe.models import FAMILIES, Json


def _in_a_fork(key: str, engine: Any, scratch: Path, lists: list[Any] | None) -> Json:
    """Engines keep what they learn of one model in their classes."""
    answer = scratch / f"{key}.json"
    answer.write_text("{}")
    if child := os.fork():
        os.waitpid(child, 0)
        return dict(json.loads(answer.read_text()))
    try:
        if heads := questions.built_heads(engine, FAMILIES[key], scratch / key):
            found = questions.facts(heads) if lists is None else {"plain": questions.left_plain(heads, lists)}
            answer.write_text(json.dumps(found))
    except BaseException:
        print(f"{key} was not built:", traceback.format_exc(limit=-3), file=sys.stderr, flush=True)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", help="an unpacked release, to import in place of the installed one")
    parser.add_argument("--lists", type=Path, help="for each family, pairs of a kind and an ignore list to try")
    parser.add_argument("--family", action="append")
    arguments = parser.parse_args()
    if arguments.source:
        sys.path.insert(1, arguments.source)
    standins.forgive_imports(arguments.engine)
    standins.forgive_libraries()
    engine = importlib.import_module(f"{__package__}.{arguments.engine}_heads")
    lists = json.loads(arguments.lists.read_text()) if arguments.lists else {}
    with tempfile.TemporaryDirectory() as scratch:
        engine.start(Path(scratch))
        found = {
            key: _in_a_fork(key, engine, Path(scratch), lists.get(key)) for key in lists or arguments.family or FAMILIES
        }
    arguments.out.write_text(json.dumps(found))
    os._exit(0)  # the process group would wait for its store


if __name__ == "__main__":
    main()
