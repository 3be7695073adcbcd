"""Every profile, and the choice among them for `ENGINE[@version][+runner]`."""

import re
from collections.abc import Iterable

from eaglekit.engines import llamacpp, sglang, trtllm, vllm
from eaglekit.engines.reading import Profile
from eaglekit.findings import Code, EaglekitError

PROFILES = (*vllm.PROFILES, *sglang.PROFILES, *trtllm.PROFILES, *llamacpp.PROFILES)
_NAME = re.compile(r"([a-z]+)(?:@[vb]?(\d{1,9}(?:\.\d{1,9})?)[\w.]*)?(?:\+(cpu|gpu))?", re.ASCII)


def _select(name: str) -> tuple[list[Profile], str | None]:
    parsed = _NAME.fullmatch(name.strip().lower())
    known = [profile for profile in PROFILES if parsed and profile.engine == parsed[1]]
    if not parsed or not known:
        choices = ", ".join(dict.fromkeys(profile.engine for profile in PROFILES))
        raise EaglekitError(
            Code.BAD_OPTION, f"There is no engine {name!r}.", f"Choose from {choices}, as in vllm or vllm@0.11."
        )
    versions = sorted({profile.version for profile in known})
    asked = (*map(int, parsed[2].split(".")), 0)[:2] if parsed[2] else versions[-1]
    below, above = [v for v in versions if v <= asked][-1:], [v for v in versions if v >= asked][:1]
    chosen = [
        profile
        for profile in known
        if profile.version in below + above and (not parsed[3] or profile.runner in (None, parsed[3]))
    ]
    names = " and ".join(dict.fromkeys(profile.name.partition("+")[0] for profile in chosen))
    if asked in versions:
        return chosen, None
    if below and above:
        return chosen, f"{name} lies between two profiles, so it must satisfy both {names}."
    return chosen, f"{name} has no profile of its own; the nearest, {names}, is used."


def select_profiles(names: Iterable[str]) -> tuple[tuple[Profile, ...], list[str]]:
    """The profiles that the names stand for, and a note for each name that has none of its own."""
    selected = [_select(name) for name in names]
    profiles = dict.fromkeys(profile for chosen, _ in selected for profile in chosen)
    return tuple(profiles), [note for _, note in selected if note]


def is_newest(profile: Profile) -> bool:
    return profile.version == max(other.version for other in PROFILES if other.engine == profile.engine)
