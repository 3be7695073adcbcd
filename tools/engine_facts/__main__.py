"""Write the data file of each named release, and hold the engine's faults.toml to that release's source.

usage: python -m tools.engine_facts ENGINE VERSION... [--accept FACT]... [--archives DIR]

A fact that differs much from the release before has more often moved in the source than changed, so it stops the
command. Read the source, and then mend this script or pass `--accept FACT`.
"""

import argparse
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from eaglekit.engines.releases.files import ENGINES_FOLDER, known_faults, parse_version
from eaglekit.engines.releases.release import Fact
from eaglekit.io.local import cache_folder
from tools.engine_facts import sglang, vllm
from tools.engine_facts.archive import Archive, download, read_archive
from tools.engine_facts.release_files import Entry, Facts, read_entries, write_entries
from tools.engine_facts.symbols import Package

_READERS = {"vllm": vllm.facts, "sglang": sglang.facts}
# Every release has these, so one that comes out empty has moved in the source.
_NEVER_EMPTY = (Fact.CAPTURABLE, Fact.SHARING, Fact.YARN_FIELDS, f"{Fact.FIELDS}.llama_eagle3")
_LARGE_SHARE, _LARGE_COUNT = 0.2, 5  # a large change is both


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


def large_changes(before: Facts, after: Facts) -> Iterator[tuple[str, str]]:
    """Each such fact, and how it changed. New names are no change: a release may add any number of targets."""
    old_targets, new_targets = before.get(Fact.TARGETS, set()), after.get(Fact.TARGETS, set())
    for fact in sorted({*before, *after}):
        old, new = set(before.get(fact, ())), set(after.get(fact, ()))
        lost, gained = old - new, (new - old) & set(old_targets)
        if fact != Fact.TARGETS:
            lost -= set(old_targets) - set(new_targets)
        if len(lost) + len(gained) >= max(_LARGE_COUNT, _LARGE_SHARE * len(old)):
            yield fact, f"{fact} loses {len(lost)} of its {len(old)} names and gains {len(gained)}"


def _nearest(label: str, entries: dict[str, Entry]) -> Entry | None:
    """That release as it was last written, or else the one before it."""
    earlier = [each for each in entries if parse_version(each) <= parse_version(label)]
    return entries[max(earlier, key=parse_version)] if earlier else None


def add_release(engine: str, archive: Archive, entries: dict[str, Entry], accepted: Collection[str] = ()) -> list[str]:
    """Gives what a maintainer must look into."""
    facts, label = _READERS[engine](Package(archive.files)), label_of(archive, list(entries))
    left_out = f"{engine} {archive.version} is left out"
    if empty := [fact for fact in _NEVER_EMPTY if not facts.get(fact)]:
        return [f"{left_out}: the script found no {', '.join(empty)}."]
    nearest = _nearest(label, entries)
    changes = large_changes(nearest.facts, facts) if nearest else ()
    if doubts := [f"{left_out}: {how}. If so, pass --accept {fact}." for fact, how in changes if fact not in accepted]:
        return doubts
    entries[label] = Entry(archive.transformers, facts)
    return list(wrong_ranges(engine, archive))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=_READERS)
    parser.add_argument("versions", nargs="+", metavar="version")
    parser.add_argument("--accept", action="append", default=[], metavar="FACT", help="a large change that is true")
    parser.add_argument("--archives", type=Path, default=cache_folder() / "archives", help="where to keep downloads")
    arguments = parser.parse_args()
    engine, folder = arguments.engine, ENGINES_FOLDER / arguments.engine / "versions"
    entries = read_entries(folder)
    problems = []
    for version in arguments.versions:
        archive = read_archive(download(engine, version, arguments.archives))
        problems += add_release(engine, archive, entries, arguments.accept)
        write_entries(engine, entries, folder)
    print(*problems, sep="\n", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
