"""What an engine needs of the target's class, and how it takes hidden states from it."""

from collections.abc import Iterable
from functools import partial

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.catalogue import RELEASES, is_newest
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.faults import decoder_family_of, family_of
from eaglekit.engines.releases.release import Fact, Fault, Release
from eaglekit.findings import Code
from eaglekit.io.tensors import identity

_WITHOUT_PIPELINE = "Serve it without pipeline parallelism: leave out --pipeline-parallel."


def capture(loading: Loading, drafter: Drafter, layer_ids: Iterable[int], *, reaches_last: bool) -> Drafter:
    """States are captured in order of depth, once each, and only where the engine can reach."""
    target, asked = loading.target, list(layer_ids)
    last = target.num_layers if reaches_last else target.num_layers - 1
    aux_layers = tuple(sorted({aux_layer for aux_layer in asked if 0 <= aux_layer <= last}))
    built = drafter.method.num_aux_layers * drafter.target_hidden_size
    given = len(aux_layers) * target.hidden_size
    if built != given:
        states = f"{len(aux_layers)} states of {target.hidden_size}"
        loading.fails_to_draft(
            Code.ENGINE_TAPS,
            f"asks for layers {asked} and gets {states}, but its fc takes {built}.",
            expected=f"{built} hidden states",
            found=f"{given} hidden states",
        )
    return drafter.with_options(aux_layers=aux_layers)


def check_final_state(loading: Loading, drafter: Drafter) -> None:
    """For a drafter that takes no auxiliary layers."""
    theirs = loading.target.hidden_size
    if drafter.hidden_size != theirs:
        predicate = f"feeds the target's final state, of width {theirs}, to layers of width {drafter.hidden_size}."
        loading.fails_to_draft(Code.ENGINE_TAPS, predicate)


def without_skipped_fc(loading: Loading, drafter: Drafter) -> Drafter:
    """For an engine that tells hidden states from fed-back states by their size alone."""
    if drafter.method.num_aux_layers * drafter.target_hidden_size != drafter.hidden_size:
        return drafter
    predicate = "skips fc when the hidden states are as wide as the drafter, as with a single auxiliary layer."
    loading.loses_acceptance(Code.ENGINE_OPTION, predicate)
    skipping = drafter.with_options(fc_bias=False, fc_norm=False, norm_before_fc=False)
    skipping = skipping.without(*drafter.expected.keys() - skipping.expected.keys())
    return skipping.with_weights({"fc.weight": identity(drafter.hidden_size)})


def can_capture(release: Release, target: Target, *, for_blocks: bool = False) -> bool | None:
    """None if that is not known."""
    able = (for_blocks and release.fact(Fact.CAPTURABLE_FOR_BLOCKS)) or release.fact(Fact.CAPTURABLE)
    model_types = release.fact(Fact.CAPTURABLE_MODEL_TYPES)
    if model_types and not any(model_type in target.model_type for model_type in model_types):
        return False
    family = family_of(release, target)
    return family in able if family and able else None


def _check_aux_layers(loading: Loading) -> None:
    release, target = loading.release, loading.target
    method = loading.trained.method
    wanted = f"{method.title} hidden states from a {target.family} target"
    can_capture_it = partial(can_capture, target=target, for_blocks=isinstance(method, DFlash))
    if can_capture_it(release) is False:
        able = " or ".join(other.number for other in RELEASES if is_newest(other) and can_capture_it(other))
        fix = f"Serve it with {able}." if able else "No other release is known to; EAGLE-1 needs no auxiliary layers."
        loading.fails_to_start(Code.UNTAPPABLE, f"takes no {wanted}.", found=target.family, fix=fix)


def _check_sharing(loading: Loading) -> None:
    family = family_of(loading.release, loading.target)
    if family and family not in loading.release.fact(Fact.SHARING):
        predicate = f"cannot give a drafter the embedding and head of a {loading.target.family} target."
        loading.fails_to_start(Code.NO_SHARED_TABLES, predicate, found=family)


def check_pipeline(loading: Loading, *, takes_aux_layers: bool) -> None:
    if not loading.deployment.pipeline_parallel:
        return
    release, target = loading.release, loading.target
    family, decoder = family_of(release, target), decoder_family_of(release, target)
    if loading.has(Fault.NO_PIPELINE):
        predicate = "runs no drafter under pipeline parallelism."
    elif family and family not in release.fact(Fact.PIPELINED):
        predicate = f"cannot split a {target.family} target into pipeline stages."
    elif takes_aux_layers and decoder and decoder not in release.fact(Fact.CAPTURED_ACROSS_STAGES):
        predicate = f"passes no hidden states between the pipeline stages of a {target.family} target."
    else:
        return
    loading.fails_to_start(Code.NO_PIPELINE, predicate, fix=_WITHOUT_PIPELINE)


def check_target_class(loading: Loading, *, takes_aux_layers: bool) -> None:
    if takes_aux_layers:
        _check_aux_layers(loading)
    if not (isinstance(loading.trained.method, DFlash) and loading.release.fact(Fact.CAPTURABLE_FOR_BLOCKS)):
        _check_sharing(loading)  # which such a release does by other means too
    check_pipeline(loading, takes_aux_layers=takes_aux_layers)
