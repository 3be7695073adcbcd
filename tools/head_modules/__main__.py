"""Build each family's MTP head in these releases of an engine, and store what they call its modules.

usage: python -m tools.head_modules ENGINE PYTHON RELEASE... [--family KEY]... [--archives DIR]

PYTHON has any release of the engine installed. RELEASE is a version or the path of an archive. Its Python files are
run on the meta device, with stand-ins for its kernels.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from eaglekit.engines.catalogue import releases_of
from eaglekit.engines.mtp.facts import data_file, histories, stored_values
from eaglekit.engines.releases.files import parse_version
from eaglekit.io.local import cache_folder
from eaglekit.io.text import Json
from tools.engine_facts.__main__ import label_of
from tools.engine_facts.archive import download, read_archive
from tools.head_modules.asking import ask
from tools.head_modules.probe.models import FAMILIES


def _lines(releases: dict[str, Json]) -> Iterator[str]:
    """Of one family. A release that was not built changes nothing else."""
    built = {label: values for label, values in releases.items() if values}
    keys = dict.fromkeys(key for values in built.values() for key in values)
    columns = {"built": {label: bool(values) for label, values in releases.items()}}
    columns |= {key: {label: values.get(key, False) for label, values in built.items()} for key in sorted(keys)}
    for key, column in columns.items():
        changes = zip(column.items(), [False, *column.values()], strict=False)
        items = [f'"{label}" = {json.dumps(value)}' for (label, value), before in changes if value != before]
        yield f'"{key}" = {{{", ".join(items)}}}'


def store(engine: str, label: str, found: Json) -> None:
    labels = sorted({label, *(release.label for release in releases_of(engine))}, key=parse_version)
    lines = [f"# Written by `python -m tools.head_modules {engine}`. engines/mtp/facts.py explains the keys."]
    for family in FAMILIES:
        releases = {each: stored_values(engine, parse_version(each), family) for each in labels}
        lines += ["", f"[{family}]", *_lines(releases | {label: found.get(family, releases[label])})]
    data_file(engine).write_text("\n".join(lines) + "\n", encoding="utf-8")
    histories.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("vllm", "sglang"))
    parser.add_argument("python")
    parser.add_argument("releases", nargs="+", metavar="release")
    parser.add_argument("--family", action="append", default=[], choices=FAMILIES, help="by default, every one")
    parser.add_argument("--archives", type=Path, default=cache_folder() / "archives", help="where to keep downloads")
    arguments = parser.parse_args()
    engine = arguments.engine
    for name in arguments.releases:
        archive = Path(name) if Path(name).is_file() else download(engine, name, arguments.archives)
        label = label_of(read_archive(archive), [release.label for release in releases_of(engine)])
        found = ask(engine, arguments.python, archive, families=arguments.family)
        store(engine, label, found)
        print(f"{engine} {label}: built {', '.join(family for family in found if found[family])}", flush=True)


if __name__ == "__main__":
    main()
