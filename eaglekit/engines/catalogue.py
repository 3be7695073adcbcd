"""Every release, and the choice among them for `ENGINE[@version][+runner]`."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from eaglekit.engines.facts import Fact
from eaglekit.engines.release import Release, Version
from eaglekit.engines.release_file import ENGINES_FOLDER, parse_version, read_release
from eaglekit.findings import Code, EaglekitError, Finding

ENGINE_NAMES = ("vllm", "sglang", "trtllm", "llamacpp")
DEFAULT_ENGINE = ENGINE_NAMES[0]
_RUN_ON_BOTH_RUNNERS = "vllm@0.32"  # so it is listed twice; any other release is listed as a GPU runs it
_NAME = re.compile(
    r"(?P<engine>[a-z]+)(?:@[vb]?(?P<version>\d{1,9}(?:\.\d{1,9}){0,2})[\w.]*)?(?:\+(?P<runner>cpu|gpu))?", re.ASCII
)


@cache
def _on_cpu(release: Release) -> Release:
    """A CPU gets the older model runner, while there is one."""
    return replace(release, runner="cpu") if release.fact(Fact.OLDER_TAP_FIELDS) else release


def _read_releases() -> list[Release]:
    releases = []
    for release in map(read_release, ENGINES_FOLDER.glob("*/releases/*.toml")):
        if release.number == _RUN_ON_BOTH_RUNNERS:
            releases += [replace(release, runner="gpu"), replace(release, runner="cpu")]
        else:
            releases.append(release)
    return sorted(releases, key=lambda release: (ENGINE_NAMES.index(release.engine), release.version))


RELEASES = _read_releases()


@dataclass(frozen=True, slots=True)
class Selection:
    releases: tuple[Release, ...]
    findings: tuple[Finding, ...]  # one for each name that no release covers


def releases_of(engine: str) -> list[Release]:
    """From the oldest."""
    return [release for release in RELEASES if release.engine == engine]


def _covering(versions: list[Version], asked: Version) -> Version | None:
    """A later patch is judged as the last release before it in its minor version."""
    if asked in versions:
        return asked
    series = [version for version in versions if version[:2] == asked[:2]]
    if series and len(asked) == 2:  # as in sglang@0.5
        return series[-1]
    return max((version for version in series if version < asked), default=None)


def _nearest(versions: list[Version], asked: Version) -> list[Version]:
    below = [version for version in versions if version < asked]
    above = [version for version in versions if version > asked]
    return below[-1:] + above[:1]


def _not_covered(name: str, chosen: Iterable[Release]) -> Finding:
    nearest = " and ".join(dict.fromkeys(release.number for release in chosen))
    return Finding(Code.RELEASE_NOT_COVERED, f"{name} is not covered; it is judged as {nearest}.", "warning")


def _select(name: str) -> Selection:
    parsed = _NAME.fullmatch(name.strip().lower())
    if not parsed or parsed["engine"] not in ENGINE_NAMES:
        fix = f"Choose from {', '.join(ENGINE_NAMES)}, as in vllm or vllm@0.11."
        raise EaglekitError(Code.BAD_OPTION, f"There is no engine {name!r}.", fix)
    known = releases_of(parsed["engine"])
    versions = sorted({release.version for release in known})
    asked = parse_version(parsed["version"]) if parsed["version"] else versions[-1]
    covering = _covering(versions, asked)
    wanted = _nearest(versions, asked) if covering is None else [covering]
    chosen = [release for release in known if release.version in wanted]
    if parsed["runner"]:
        chosen = [release for release in chosen if release.runner in (None, parsed["runner"])]
    if parsed["runner"] == "cpu":
        chosen = [release if release.runner else _on_cpu(release) for release in chosen]
    return Selection(tuple(chosen), (_not_covered(name, chosen),) if covering is None else ())


def select_releases(names: Iterable[str]) -> Selection:
    selections = [_select(name) for name in names]
    releases = dict.fromkeys(release for selection in selections for release in selection.releases)
    return Selection(tuple(releases), tuple(finding for selection in selections for finding in selection.findings))


def is_newest(release: Release) -> bool:
    return release.version == releases_of(release.engine)[-1].version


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
