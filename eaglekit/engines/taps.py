"""How an engine takes features from the target."""

from collections.abc import Iterable

from eaglekit.engines.catalogue import RELEASES
from eaglekit.engines.reading import Loading
from eaglekit.engines.release import matches
from eaglekit.findings import Code
from eaglekit.spec.drafter import Drafter


def check_family(loading: Loading, drafter: Drafter) -> None:
    release, family = loading.release, loading.target.family
    features = f"{drafter.method.title} features from a {family} target"
    if matches(family, release.tappable):
        return
    if not matches(family, release.untappable):
        loading.warn(Code.UNTAPPABLE, f"is not known to take {features}.")
        return
    able = dict.fromkeys(other.number for other in RELEASES if family in other.tappable)
    fix = f"Serve it with {' or '.join(able)}." if able else "No profiled engine can; EAGLE-1 needs no taps."
    loading.fails_to_start(Code.UNTAPPABLE, f"takes no {features}.", found=family, fix=fix)


def capture(loading: Loading, drafter: Drafter, boundaries: Iterable[int]) -> Drafter:
    """States are captured in order of depth, once each, and only where the release can reach."""
    target, asked = loading.target, list(boundaries)
    last = loading.release.last_boundary(target)
    taps = tuple(sorted({tap for tap in asked if 0 <= tap <= last}))
    built = drafter.method.tap_count * drafter.target_hidden_size
    given = len(taps) * target.hidden_size
    if built != given:
        states = f"{len(taps)} states of {target.hidden_size}"
        loading.crashes(
            Code.ENGINE_TAPS,
            f"asks for boundaries {asked} and gets {states}, but its fc takes {built}.",
            expected=f"{built} features",
            found=f"{given} features",
        )
    return drafter.with_options(taps=taps)


def check_fc_is_applied(loading: Loading, drafter: Drafter) -> None:
    """For an engine that tells features from fed-back states by their size alone."""
    if drafter.method.tap_count * drafter.target_hidden_size == drafter.hidden_size:
        predicate = "skips fc when the features are as wide as the drafter, as with a single tap."
        loading.loses_acceptance(Code.ENGINE_OPTION, predicate)
