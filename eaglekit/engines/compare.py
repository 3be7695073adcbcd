"""Compare the drafter as trained with the drafter as an engine reads it. Each difference is a finding."""

from collections.abc import Sequence

import numpy as np

from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS, compare_with_target
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import VocabWeight
from eaglekit.drafters.spec.weights import MASK_EMBEDDING, TOKEN_MAP
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.readers import build_drafter
from eaglekit.engines.reading import EngineReading, Stop
from eaglekit.engines.releases.release import Release
from eaglekit.findings import Code, Finding, failures, listing, naming
from eaglekit.io.formats.checkpoint import MASK_FILE, Checkpoint
from eaglekit.io.tensors import compare, is_zero
from eaglekit.nn.patterns import shown_causality, with_causality
from eaglekit.nn.rope import same_rotation

# Faults of the drafter itself: an engine can read it exactly and still serve it badly.
_FAITHFULLY_BROKEN = {
    Code.MASK_TOKEN,
    Code.NOT_FINITE,
    Code.WRONG_TARGET,
    Code.MAP_INVALID,
    Code.TENSOR_MISSING,
    Code.HEAD_MISSING,
    Code.UNTRAINED,
}


def shown(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _misreads(loading: Loading, name: str, *, expected: object, found: object) -> None:
    code = Code.LAYER_COUNT if name == "layers" else Code.ENGINE_OPTION
    loading.misread.append(name)
    theirs, ours = shown(found), shown(expected)
    loading.loses_acceptance(code, f"reads {name} as {theirs}, not {ours}.", expected=ours, found=theirs)


def computing_options(drafter: Drafter) -> dict[str, object]:
    """Those that no tensor's shape would give away."""
    return {
        "method": drafter.method.name,
        "layers": drafter.num_layers,
        **drafter.attention.values(),
        "rope_interleave": drafter.attention.rope_interleave,
        "logit_scale": drafter.logit_scale,
        **drafter.method.flags,
        **drafter.method.settings,
    }


def shown_patterns(drafter: Drafter) -> str:
    patterns = drafter.attention.patterns
    if any(pattern.chunk or pattern.unit_qk or pattern.temperature or not pattern.rotates for pattern in patterns):
        return str(patterns)
    return f"sliding_window {drafter.attention.windows}"


def _compare_patterns(loading: Loading, trained: Drafter, read: Drafter) -> None:
    ours, theirs = trained.attention.patterns, read.attention.patterns
    if with_causality(ours, True) != with_causality(theirs, True):
        _misreads(loading, "attention", expected=shown_patterns(trained), found=shown_patterns(read))
    if [pattern.bidirectional for pattern in ours] != [pattern.bidirectional for pattern in theirs]:
        _misreads(loading, "causality", expected=shown_causality(ours), found=shown_causality(theirs))


def _compare_options(loading: Loading, trained: Drafter, read: Drafter) -> None:
    theirs = computing_options(read)
    for name, value in computing_options(trained).items():
        if theirs.get(name) != value:
            _misreads(loading, name, expected=value, found=theirs.get(name))
    if read.num_layers == trained.num_layers:
        _compare_patterns(loading, trained, read)
    if abs(read.rms_norm_eps / trained.rms_norm_eps - 1) > 1e-6:
        _misreads(loading, "rms_norm_eps", expected=f"{trained.rms_norm_eps:g}", found=f"{read.rms_norm_eps:g}")


def _compare_aux_layers(loading: Loading, trained: Drafter, read: Drafter) -> None:
    if read.method.layer_ids != trained.method.layer_ids:
        expected = str(list(trained.method.aux_layers) or "the final state")
        found = str(list(read.method.aux_layers) or "the final state")
        predicate = f"takes the hidden states of layers {found}, not {expected}."
        loading.loses_acceptance(Code.ENGINE_TAPS, predicate, expected=expected, found=found)


def _compare_rotation(loading: Loading, trained: Drafter, read: Drafter) -> None:
    expected, found = trained.attention.rope, read.attention.rope
    if not same_rotation(found, expected, trained.attention.head_dim):
        predicate = f"rotates with {found}, not with {expected}."
        loading.loses_acceptance(Code.ENGINE_ROPE, predicate, expected=str(expected), found=str(found))


def _compare_biases(loading: Loading, trained: Drafter, read: Drafter) -> None:
    unbuilt = [name for name in trained.used_weights if name.endswith(".bias") and name not in read.weights]
    if dropped := listing(name for name in unbuilt if not is_zero(trained.weights[name])):
        loading.loses_acceptance(
            Code.ENGINE_BIAS, f"builds no {dropped}, and drops it.", expected=dropped, found="none"
        )


def _compare_later_norms(loading: Loading, trained: Drafter, read: Drafter) -> None:
    """Files can hold two norms for a later layer's input, and trainers and engines differ in which they apply."""
    names = (f"layers.{layer}.input_layernorm.weight" for layer in range(1, trained.num_layers))
    both = [name for name in names if name in trained.weights and name in read.weights]
    if any(finding.code is Code.UNINITIALISED for finding in loading.findings):  # that says it already
        return
    if others := listing(name for name in both if compare(trained.weights[name], read.weights[name]) == "different"):
        loading.loses_acceptance(Code.ENGINE_OPTION, f"takes another of the files' norms for {others}.")


def _compare_token_maps(loading: Loading, trained: Drafter, read: Drafter) -> None:
    if trained.has_token_list and TOKEN_MAP not in read.weights:
        loading.misread.append("token list")
        loading.loses_acceptance(Code.ENGINE_MAP, "is given no token list, and drafts from the whole vocabulary.")
    is_mapped = TOKEN_MAP in trained.weights or TOKEN_MAP in read.weights
    if not is_mapped or read.draft_vocab_size != trained.draft_vocab_size:
        return
    if wrong := int(np.count_nonzero(read.token_ids() != trained.token_ids())):
        predicate = f"maps {wrong} of {read.draft_vocab_size} draft tokens to other target ids."
        loading.loses_acceptance(Code.ENGINE_MAP, predicate)


def _compare_vocab_weight(loading: Loading, read: Drafter, which: VocabWeight, *, sample: bool) -> None:
    trained, name = loading.trained, VOCAB_WEIGHTS[which]
    if name in trained.weights and name not in read.weights:
        equality = compare_with_target(trained, which, loading.target, sample=sample)
        if equality == "different":
            predicate = f"replaces the drafter's own {which} with the target's, which differs."
            loading.misread.append(which)
            loading.loses_acceptance(Code.TABLE_REPLACED, predicate)
        elif equality is None:
            predicate = f"replaces the drafter's {which} with the target's, whose weights are not at hand to compare."
            loading.is_not_covered(predicate, fix="Give the target with its weights.")
    # The user set the file's own aside, but the engine still finds it.
    finds_it = name in read.weights and name not in trained.weights and not loading.verdict.fails
    if not finds_it:
        return
    equality = loading.target.compare_vocab_weight(read.weights[name], which, sample=sample)
    if equality == "different":
        loading.loses_acceptance(Code.TABLE_REPLACED, f"uses the file's {which}, not the target's.")
    elif equality is None:
        predicate = f"uses the file's {which}, and the target's weights are not at hand to compare."
        loading.is_not_covered(predicate, fix="Give the target with its weights.")


def _compare_weights(loading: Loading, trained: Drafter, read: Drafter, *, sample: bool) -> None:
    _compare_biases(loading, trained, read)
    _compare_later_norms(loading, trained, read)
    _compare_token_maps(loading, trained, read)
    if MASK_EMBEDDING in trained.weights and MASK_EMBEDDING not in read.weights:
        loading.loses_acceptance(
            Code.TABLE_REPLACED, f"does not read {MASK_FILE}, and embeds the mask token otherwise."
        )
    if not any(finding.code is Code.TIED_HEAD for finding in loading.findings):  # that says it already
        for which in VOCAB_WEIGHTS:
            _compare_vocab_weight(loading, read, which, sample=sample)


def read_as(
    release: Release,
    checkpoint: Checkpoint,
    trained: Drafter,
    deployment: Deployment,
    *,
    general: Sequence[Finding] = (),
    sample: bool = True,
) -> EngineReading:
    """What the engine would make of these files. `general` holds the findings that concern no one engine. With
    `sample`, large embeddings and heads are compared by a few rows."""
    loading = Loading(release, checkpoint, trained, deployment)
    try:
        with naming(checkpoint.name, deployment.target.name):
            read = build_drafter(loading)
    except Stop:
        return loading.reading(None)
    _compare_options(loading, trained, read)
    _compare_aux_layers(loading, trained, read)
    _compare_rotation(loading, trained, read)
    general_errors = {finding.code for finding in failures(general)}
    if loading.verdict.runs and Code.TENSOR_SHAPE not in general_errors:
        _compare_weights(loading, trained, read, sample=sample)
    if not loading.verdict.fails and (fatal := sorted(general_errors & _FAITHFULLY_BROKEN)):
        loading.loses_acceptance(fatal[0], "loads the drafter as it is, fault and all.")
    return loading.reading(read)
