"""Write an engine's release files, each as its difference from the one before."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

from eaglekit.engines.releases.files import parse_version, read_release

Facts = Mapping[str, Set[str]]


@dataclass(frozen=True)
class Entry:
    transformers: int
    facts: Facts


def read_entries(folder: Path) -> dict[str, Entry]:
    """By the label of each release."""
    releases = map(read_release, folder.glob("*.toml"))
    return {release.label: Entry(release.transformers, release.facts) for release in releases}


def _table(title: str, facts: Facts, others: Facts) -> Iterator[str]:
    differences = {fact: sorted(names - others.get(fact, set())) for fact, names in sorted(facts.items())}
    if any(differences.values()):
        yield f"\n[{title}]"
    for fact, names in differences.items():
        items = ", ".join(f'"{name}"' for name in names)
        if len(fact) + len(items) > 110:
            lines = fill(items, 120, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
            yield f'"{fact}" = [\n{lines},\n]'
        elif names:
            yield f'"{fact}" = [{items}]'


def write_entries(engine: str, entries: Mapping[str, Entry], folder: Path) -> None:
    earlier_label, earlier = None, Entry(0, {})
    for label in sorted(entries, key=parse_version):
        entry = entries[label]
        lines = [
            f"# Written by `python -m tools.engine_facts {engine}`.",
            f'engine = "{engine}"',
            f'version = "{label}"',
        ]
        if earlier_label:
            lines.append(f'like = "{earlier_label}"')
        lines.append(f"transformers = {entry.transformers}")
        lines += _table("added", entry.facts, earlier.facts)
        lines += _table("removed", earlier.facts, entry.facts)
        (folder / f"{label}.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")
        earlier_label, earlier = label, entry
