"""Write the data file of each named release, and hold the engine's faults.toml to that release's source.

usage: python -m tools.engine_facts ENGINE VERSION... [--archives DIR]
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from eaglekit.engines.releases.files import ENGINES_FOLDER, known_faults, parse_version
from eaglekit.engines.releases.release import Fact
from eaglekit.io.local import cache_folder
from tools.engine_facts import sglang, vllm
from tools.engine_facts.archive import Archive, download, read_archive
from tools.engine_facts.release_files import Entry, read_entries, write_entries
from tools.engine_facts.symbols import Package

_READERS = {"vllm": vllm.facts, "sglang": sglang.facts}
# Every release has these, so one that comes out empty has moved in the source.
_NEVER_EMPTY = (Fact.CAPTURABLE, Fact.SHARING, Fact.YARN_FIELDS, f"{Fact.FIELDS}.llama_eagle3")


def label_of(archive: Archive, known: list[str]) -> str:
    """The first release of a minor version goes by that version alone, unless its engine counts in patches."""
    major, minor, patch = archive.version.major, archive.version.minor, archive.version.micro
    whole = f"{major}.{minor}.{patch}"
    has_patches = any(label.startswith(f"{major}.{minor}.") for label in known)
    return whole if patch and (has_patches or not major) else f"{major}.{minor}"


def wrong_ranges(engine: str, archive: Archive) -> Iterator[str]:
    version = parse_version(str(archive.version))
    for fault in known_faults(engine):
        if evidence := fault.sign or fault.mended_by:
            is_found = evidence["text"] in archive.files.get(evidence["file"], "")
            has_fault = is_found if fault.sign else not is_found
            if has_fault != fault.covers(version):
                yield f"{engine} {archive.version} {'has' if has_fault else 'lacks'} this fault: {fault.what}"


def add_release(engine: str, archive: Archive, entries: dict[str, Entry]) -> list[str]:
    """Gives what a maintainer must look into."""
    facts = _READERS[engine](Package(archive.files))
    if empty := [fact for fact in _NEVER_EMPTY if not facts.get(fact)]:
        return [f"{engine} {archive.version} is left out: the script found no {', '.join(empty)}."]
    entries[label_of(archive, list(entries))] = Entry(archive.transformers, facts)
    return list(wrong_ranges(engine, archive))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=_READERS)
    parser.add_argument("versions", nargs="+", metavar="version")
    parser.add_argument("--archives", type=Path, default=cache_folder() / "archives", help="where to keep downloads")
    arguments = parser.parse_args()
    engine, folder = arguments.engine, ENGINES_FOLDER / arguments.engine / "versions"
    entries = read_entries(folder)
    problems = []
    for version in arguments.versions:
        problems += add_release(engine, read_archive(download(engine, version, arguments.archives)), entries)
        write_entries(engine, entries, folder)
    print(*problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
