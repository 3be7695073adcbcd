"""Every release, and the choice among them for `ENGINE[@version][+runner]`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from eaglekit.engines.release import Release
from eaglekit.engines.release_file import ENGINES_FOLDER, read_release
from eaglekit.findings import Code, EaglekitError

ENGINE_NAMES = ("vllm", "sglang", "trtllm", "llamacpp")
DEFAULT_ENGINE = ENGINE_NAMES[0]
_RUNNERS = (None, "gpu", "cpu")
_NAME = re.compile(
    r"(?P<engine>[a-z]+)(?:@[vb]?(?P<version>\d{1,9}(?:\.\d{1,9})?)[\w.]*)?(?:\+(?P<runner>cpu|gpu))?", re.ASCII
)


def _order(release: Release) -> tuple[object, ...]:
    return ENGINE_NAMES.index(release.engine), release.version, _RUNNERS.index(release.runner)


RELEASES = sorted(map(read_release, ENGINES_FOLDER.glob("*/releases/*.toml")), key=_order)


@dataclass(frozen=True, slots=True)
class Selection:
    releases: tuple[Release, ...]
    notes: tuple[str, ...]  # one for each name that has no release of its own


def _select(name: str) -> Selection:
    parsed = _NAME.fullmatch(name.strip().lower())
    if not parsed or parsed["engine"] not in ENGINE_NAMES:
        fix = f"Choose from {', '.join(ENGINE_NAMES)}, as in vllm or vllm@0.11."
        raise EaglekitError(Code.BAD_OPTION, f"There is no engine {name!r}.", fix)
    known = [release for release in RELEASES if release.engine == parsed["engine"]]
    versions = sorted({release.version for release in known})
    asked = versions[-1]
    if parsed["version"]:
        major, _, minor = parsed["version"].partition(".")
        asked = (int(major), int(minor or 0))
    below = [version for version in versions if version <= asked][-1:]
    above = [version for version in versions if version >= asked][:1]
    chosen = tuple(release for release in known if release.version in below + above)
    if parsed["runner"]:
        chosen = tuple(release for release in chosen if release.runner in (None, parsed["runner"]))
    if asked in versions:
        return Selection(chosen, ())
    names = " and ".join(dict.fromkeys(release.number for release in chosen))
    if below and above:
        return Selection(chosen, (f"{name} lies between two profiles, so it must satisfy both {names}.",))
    return Selection(chosen, (f"{name} has no profile of its own; the nearest, {names}, is used.",))


def select_releases(names: Iterable[str]) -> Selection:
    selections = [_select(name) for name in names]
    releases = dict.fromkeys(release for selection in selections for release in selection.releases)
    return Selection(tuple(releases), tuple(note for selection in selections for note in selection.notes))


def is_newest(release: Release) -> bool:
    return release.version == max(other.version for other in RELEASES if other.engine == release.engine)
