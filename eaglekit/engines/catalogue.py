"""Every release, and the choice among them for `ENGINE[@version][+runner]`."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from eaglekit.engines.reading import Attempt, EngineReading
from eaglekit.engines.releases.files import ENGINES_FOLDER, parse_version, read_release
from eaglekit.engines.releases.release import Fact, Release, Version
from eaglekit.findings import Code, EaglekitError, as_warning

ENGINE_NAMES = ("vllm", "sglang", "trtllm", "llamacpp")
DEFAULT_ENGINE = ENGINE_NAMES[0]
GATING_ENGINES = ENGINE_NAMES[:2]
_RUN_ON_BOTH_RUNNERS = "vllm@0.32"  # so it is listed twice; any other release is listed as a GPU runs it
_NAME = re.compile(
    r"(?P<engine>[a-z]+)(?:@[vb]?(?P<label>\d{1,9}(?:\.\d{1,9}){0,2}[\w.]*))?(?:\+(?P<runner>cpu|gpu))?", re.ASCII
)


@cache
def _on_cpu(release: Release) -> Release:
    """A CPU gets the older model runner, while there is one."""
    return replace(release, runner="cpu") if release.fact(Fact.OLDER_AUX_LAYER_FIELDS) else release


def _read_releases() -> list[Release]:
    releases = []
    for release in map(read_release, ENGINES_FOLDER.glob("*/versions/*.toml")):
        if release.number == _RUN_ON_BOTH_RUNNERS:
            releases += [replace(release, runner="gpu"), replace(release, runner="cpu")]
        else:
            releases.append(release)
    return sorted(releases, key=lambda release: (ENGINE_NAMES.index(release.engine), release.version))


RELEASES = _read_releases()


@dataclass(frozen=True, slots=True)
class Selection:
    releases: tuple[Release, ...] = ()
    uncovered: tuple[EngineReading, ...] = ()  # an unknown verdict for each name that no release covers
    stand_ins: frozenset[Release] = frozenset()  # the releases that are there only as the nearest to those

    def counted(self, readings: Iterable[EngineReading]) -> list[EngineReading]:
        """These readings of its releases, after the uncovered ones. A stand-in's is shown, but decides nothing."""
        counted = list(self.uncovered)
        for reading in readings:
            if reading.release in self.stand_ins:
                reading = replace(reading, findings=tuple(map(as_warning, reading.findings)))
            counted.append(reading)
        return counted


def releases_of(engine: str) -> list[Release]:
    """From the oldest."""
    return [release for release in RELEASES if release.engine == engine]


def _prerelease(label: str) -> str:
    found = re.search(r"(a|b|rc|dev)\d.*", label)
    return found[0] if found else ""


def _covering(labels: dict[Version, str], asked: str) -> Version | None:
    """A later patch is judged as its minor version, unless that has patches which differ. A release candidate or a
    nightly build stands only for itself."""
    version = parse_version(asked)
    series = sorted(each for each in labels if each[:2] == version[:2])
    if not series:
        return None
    if re.fullmatch(r"\d+\.\d+", asked):  # as in sglang@0.5
        return version if version in labels else series[-1]
    if version not in labels and series == [version[:2]]:
        version = series[0]
    return version if version in labels and _prerelease(asked) == _prerelease(labels[version]) else None


def _nearest(versions: list[Version], asked: Version) -> list[Version]:
    if asked in versions:
        return [asked]
    below = [version for version in versions if version < asked]
    above = [version for version in versions if version > asked]
    return below[-1:] + above[:1]


def _not_covered(label: str, nearest: Sequence[Release]) -> EngineReading:
    numbers = list(dict.fromkeys(release.number for release in nearest))
    attempt = Attempt(replace(nearest[0], label=label, runner=None))
    attempt.is_not_covered(
        f"is a release that eaglekit does not cover; the nearest is {' or '.join(numbers)}.",
        f"To gate on that one, pass --engine {numbers[0]}.",
        Code.RELEASE_NOT_COVERED,
    )
    return EngineReading(attempt.release, attempt.verdict, None, tuple(attempt.findings))


def _select(name: str) -> Selection:
    parsed = _NAME.fullmatch(name.strip().lower())
    if not parsed or parsed["engine"] not in ENGINE_NAMES:
        fix = f"Choose from {', '.join(ENGINE_NAMES)}, as in vllm or vllm@0.11."
        raise EaglekitError(Code.BAD_OPTION, f"There is no engine {name!r}.", fix)
    known = releases_of(parsed["engine"])
    labels, asked = {release.version: release.label for release in known}, parsed["label"]
    covering = _covering(labels, asked) if asked else max(labels)
    wanted = _nearest(sorted(labels), parse_version(asked)) if covering is None else [covering]
    chosen = [release for release in known if release.version in wanted]
    if parsed["runner"]:
        chosen = [release for release in chosen if release.runner in (None, parsed["runner"])]
    if parsed["runner"] == "cpu":
        chosen = [release if release.runner else _on_cpu(release) for release in chosen]
    return Selection(tuple(chosen), (_not_covered(asked, chosen),) if covering is None else ())


def select_releases(names: Iterable[str]) -> Selection:
    selections = [_select(name) for name in names]
    releases = dict.fromkeys(release for selection in selections for release in selection.releases)
    named = {release for selection in selections if not selection.uncovered for release in selection.releases}
    uncovered = tuple(reading for selection in selections for reading in selection.uncovered)
    return Selection(tuple(releases), uncovered, frozenset(releases.keys() - named))


def is_newest(release: Release) -> bool:
    return release.version == releases_of(release.engine)[-1].version


def is_gating(release: Release, container: str) -> bool:
    """Whether it counts for files in this container when no engine is named."""
    engines = ("llamacpp",) if container == "gguf" else GATING_ENGINES
    return release.engine in engines and is_newest(release)


def _span(run: list[Release], names: Collection[str]) -> str:
    """A release whose runners are both among the names needs no runner in its own."""

    def shown(release: Release) -> str:
        has_both = release.runner and f"{release.number}+cpu" in names
        return release.number if has_both else release.name

    first, last = shown(run[0]), shown(run[-1])
    return first if first == last else f"{first} to {last.partition('@')[2]}"


def spans(names: Collection[str]) -> list[str]:
    """These releases' names, with each unbroken run of them merged, as in `vllm@0.11 to 0.24`."""
    merged: list[str] = []
    left = dict.fromkeys(names)
    for engine in ENGINE_NAMES:
        on_gpu = [release for release in releases_of(engine) if release.runner != "cpu"]
        for is_named, releases in groupby(on_gpu, key=lambda release: release.name in names):
            if is_named:
                run = list(releases)
                merged.append(_span(run, names))
                for release in run:
                    left.pop(release.name)
                    left.pop(f"{release.number}+cpu", None)
    return merged + list(left)
