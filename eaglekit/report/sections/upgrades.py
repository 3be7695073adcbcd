"""What going from one named release of an engine to the next changes: the verdict, the findings and what is built."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise, product

from eaglekit.drafters.alternatives import Alternative, Lookup
from eaglekit.drafters.mtp.assistant import Assistant
from eaglekit.drafters.mtp.head import Head
from eaglekit.engines.alternatives import skips_first_token
from eaglekit.engines.catalogue import Selection
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.mtp.maths import assistant_maths, served_maths
from eaglekit.engines.reading import EngineReading, Verdict
from eaglekit.engines.releases.faults import has_fault
from eaglekit.engines.releases.files import parse_version
from eaglekit.engines.releases.release import Fault, Release
from eaglekit.findings import Finding
from eaglekit.report.record import Change, EngineVerdict, Upgrade
from eaglekit.report.sections.inputs import drafter_values
from eaglekit.rules import as_reported

Built = Mapping[str, object]  # what a release builds, under the names that reports use; empty if nothing is known


def built_drafter(reading: EngineReading) -> Built:
    values = drafter_values(reading.drafter) if reading.drafter else {}
    return {name: value for name, value in values.items() if name != "dtype"}  # that is the files', not the engine's


def built_head(head: Head, k: int, reading: EngineReading) -> Built:
    maths = served_maths(reading.release, head, k)
    return asdict(maths) if maths else {}


def built_alternative(alternative: Alternative, deployment: Deployment, reading: EngineReading) -> Built:
    if isinstance(alternative, Lookup):
        return {"match": "earliest" if has_fault(Fault.EARLIEST_MATCH, reading.release, Lookup.name) else "latest"}
    if isinstance(alternative, Assistant):
        return asdict(assistant_maths(reading.release, deployment.target))
    return {"skips_first_token": skips_first_token(reading.release)}


def _pairs(named: Selection) -> Iterator[tuple[Release, Release]]:
    """From each to the next newer one, and on the same model runner where both were asked about it."""
    asked = [each for each in named.releases if each not in named.stand_ins]
    by_engine: dict[str, dict[str, list[Release]]] = defaultdict(lambda: defaultdict(list))
    for release in dict.fromkeys([*(each.release for each in named.uncovered), *asked]):
        by_engine[release.engine][release.label].append(release)
    for by_label in by_engine.values():
        labels = sorted(by_label, key=lambda label: (parse_version(label), label.replace(".", "").isdecimal()))
        for older, newer in pairwise(labels):
            pairs = list(product(by_label[older], by_label[newer]))
            yield from [(old, new) for old, new in pairs if (old.runner == "cpu") == (new.runner == "cpu")] or pairs


def _only_in(reading: EngineReading, other: EngineReading) -> tuple[Finding, ...]:
    """A finding that has become an error, or has ceased to be one, counts as another."""
    said = {(each.code, each.predicate, each.verdict) for each in other.findings}
    return as_reported(each for each in reading.findings if (each.code, each.predicate, each.verdict) not in said)


def _would_show(reading: EngineReading, finding: Finding) -> bool:
    """A release that gives up early, or is not followed, shows no fault's absence. One that never drafts shows that of
    no fault in drafting."""
    if not reading.is_complete or reading.verdict is Verdict.UNKNOWN:
        return False
    return reading.verdict.runs or finding.verdict == Verdict.NO_START


def _changes(before: Built, after: Built) -> Iterator[Change]:
    for name in {**before, **after} if before and after else ():
        if before.get(name) != after.get(name):
            yield Change(name, before.get(name), after.get(name))


def _upgrade(
    old: EngineReading,
    new: EngineReading,
    verdicts: Mapping[str, EngineVerdict],
    built: Callable[[EngineReading], Built],
) -> Upgrade:
    before, after = verdicts[old.release.name], verdicts[new.release.name]

    def served(reading: EngineReading, verdict: EngineVerdict) -> Built:
        return {"served_dtype": reading.dtype, "longest_request": reading.longest_request, "launch": verdict.launch}

    appeared = _only_in(new, old)
    gone = tuple(each for each in _only_in(old, new) if _would_show(new, each))
    if Verdict.UNKNOWN in (old.verdict, new.verdict):
        return Upgrade(before, after, "unknown", appeared, gone)
    changes = tuple(_changes(built(old), built(new))) if old.verdict.runs and new.verdict.runs else ()
    if old.verdict.fails != new.verdict.fails:
        return Upgrade(before, after, "breaks" if new.verdict.fails else "mends", appeared, gone, changes)
    if not new.verdict.fails:
        changes += tuple(_changes(served(old, before), served(new, after)))
    differs = appeared or gone or changes or old.verdict is not new.verdict
    return Upgrade(before, after, "changes" if differs else "no change", appeared, gone, changes)


def upgrades(
    named: Selection,
    readings: Sequence[EngineReading] = (),
    verdicts: Sequence[EngineVerdict] = (),
    built: Callable[[EngineReading], Built] = built_drafter,
) -> tuple[Upgrade, ...] | None:
    """None unless two releases of one engine are named. Without their readings, what changes is unknown."""
    by_release = {reading.release: reading for reading in readings}
    by_name = {verdict.engine: verdict for verdict in verdicts}
    found = []
    for pair in _pairs(named):
        if all(release in by_release for release in pair):
            found.append(_upgrade(by_release[pair[0]], by_release[pair[1]], by_name, built))
        else:
            before, after = (
                by_name.get(each.name, EngineVerdict(each.name, Verdict.UNKNOWN.value, (), None)) for each in pair
            )
            found.append(Upgrade(before, after, "unknown"))
    return tuple(found) or None
