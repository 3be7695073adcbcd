"""How an engine takes features from the target."""

from collections.abc import Iterable

from eaglekit.engines.reading import Loading
from eaglekit.files.tensors import identity
from eaglekit.findings import Code
from eaglekit.spec.drafter import Drafter


def capture(loading: Loading, drafter: Drafter, boundaries: Iterable[int], *, reaches_last: bool) -> Drafter:
    """States are captured in order of depth, once each, and only where the engine can reach."""
    target, asked = loading.target, list(boundaries)
    last = target.num_layers if reaches_last else target.num_layers - 1
    taps = tuple(sorted({tap for tap in asked if 0 <= tap <= last}))
    built = drafter.method.tap_count * drafter.target_hidden_size
    given = len(taps) * target.hidden_size
    if built != given:
        states = f"{len(taps)} states of {target.hidden_size}"
        loading.fails_to_draft(
            Code.ENGINE_TAPS,
            f"asks for boundaries {asked} and gets {states}, but its fc takes {built}.",
            expected=f"{built} features",
            found=f"{given} features",
        )
    return drafter.with_options(taps=taps)


def check_final_state(loading: Loading, drafter: Drafter) -> None:
    """For a drafter that takes no taps."""
    theirs = loading.target.hidden_size
    if drafter.hidden_size != theirs:
        predicate = f"feeds the target's final state, of width {theirs}, to layers of width {drafter.hidden_size}."
        loading.fails_to_draft(Code.ENGINE_TAPS, predicate)


def without_skipped_fc(loading: Loading, drafter: Drafter) -> Drafter:
    """For an engine that tells features from fed-back states by their size alone."""
    if drafter.method.tap_count * drafter.target_hidden_size != drafter.hidden_size:
        return drafter
    predicate = "skips fc when the features are as wide as the drafter, as with a single tap."
    loading.loses_acceptance(Code.ENGINE_OPTION, predicate)
    skipping = drafter.with_options(fc_bias=False, fc_norm=False, norm_before_fc=False)
    skipping = skipping.without(*drafter.expected.keys() - skipping.expected.keys())
    return skipping.with_weights({"fc.weight": identity(drafter.hidden_size)})
