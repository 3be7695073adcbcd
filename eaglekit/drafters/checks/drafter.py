"""Rules on a drafter and its target that hold whatever the engine."""

import os
from collections.abc import Iterable, Iterator
from functools import partial

from eaglekit.drafters.checks.noise import initialisation
from eaglekit.drafters.checks.overrides import check_overrides
from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS, check_inventory, check_values, compare_with_target
from eaglekit.drafters.dflash.checks import check_depth, check_mask_token
from eaglekit.drafters.layouts.canonical import FROM_GUESS
from eaglekit.drafters.layouts.read import Trained, read_drafter
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_DEFAULT
from eaglekit.drafters.spec.target import Target, VocabWeight
from eaglekit.drafters.spec.weights import HEAD
from eaglekit.findings import Code, Finding, as_warning, errors, failures, listing, naming
from eaglekit.io.formats.checkpoint import Checkpoint, open_checkpoint, rival_files, whole_file_beside_index
from eaglekit.io.source import Source
from eaglekit.options import Overrides

_COMPARE = "An earlier conversion did that. Compare these files with its source, by `eaglekit validate`."
# Errors in the files that the reading has already put right, so that `convert` can write the repair.
REPAIRED = frozenset({Code.MAP_MISSING, Code.MAP_ABSOLUTE, Code.CONFIG_EDITED})


# Doubts about how it was trained. A measurement settles them: its figure is that of the files, whatever was meant.
_SETTLED_BY_MEASURING = frozenset({Code.UNTRAINED, Code.MAP_ABSOLUTE, Code.MAP_INVALID, Code.CONFIG_CONTRADICTED})


def unrepaired(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in failures(findings) if finding.code not in REPAIRED]


def unmeasurable(findings: Iterable[Finding]) -> list[Finding]:
    """The errors after which there is no drafter to run."""
    return [finding for finding in unrepaired(findings) if finding.code not in (Code.NORM_MISSING, Code.UNTRAINED)]


def once_measured(findings: Iterable[Finding]) -> list[Finding]:
    return [
        as_warning(finding) if finding.undecided and finding.code in _SETTLED_BY_MEASURING else finding
        for finding in findings
    ]


def spread_aux_layers(count: int, num_layers: int) -> tuple[int, ...]:
    """Valid layer ids, evenly spread, for where the default is of no use."""
    if count > num_layers - 1:
        return tuple(range(min(count, num_layers + 1)))
    return tuple(1 + (num_layers - 2) * index // max(1, count - 1) for index in range(count))


def _check_config(trained: Trained) -> Iterator[Finding]:
    drafter, stated = trained.drafter, trained.stated_layers
    if stated not in (None, drafter.num_layers):
        message = f"num_hidden_layers is {stated}, but the tensors make {drafter.num_layers}."
        yield Finding(Code.LAYER_COUNT, message, "warning", expected=str(drafter.num_layers), found=str(stated))
    if trained.stated_tied and HEAD in drafter.weights:
        message = "tie_word_embeddings is true, but the drafter has a head of its own."
        yield Finding(Code.TIED_HEAD, message, "warning", expected="false", found="true")
    if drafter.draft_vocab_size != drafter.vocab_size and HEAD not in drafter.weights and not drafter.has_token_list:
        message = f"The tensor {HEAD} is missing, though draft_vocab_size is {drafter.draft_vocab_size}."
        yield Finding(Code.HEAD_MISSING, message, expected=HEAD, found="nothing")


def _check_guesses(trained: Trained) -> Iterator[Finding]:
    drafter = trained.drafter
    anchor, other_anchor = ("true", "false") if drafter.method.flags.get("sample_from_anchor") else ("false", "true")
    # For each: how it is named, the value in use, and the option that states it.
    values = {
        "taps": (
            "The auxiliary layers are",
            f"{list(drafter.method.aux_layers) or drafter.method.default_aux_rule}",
            "--taps",
        ),
        "rope": ("rope_theta is", f"{drafter.attention.rope.theta:g}", "--rope-theta"),
        "eps": ("rms_norm_eps is", f"{drafter.rms_norm_eps:g}", "--draft-config"),
        "norm_before_residual": ("norm_before_residual is", "false", "--set norm_before_residual=true"),
        "sample_from_anchor": ("sample_from_anchor is", anchor, f"--set sample_from_anchor={other_anchor}"),
        "token_map": ("What d2t holds is", "offsets", "--set token_map=absolute"),
    }
    for name in trained.guesses:
        subject, value, option = values[name]
        fix = f"If it was trained otherwise, pass {option}; `eaglekit diagnose` can search for the value."
        if drafter.sources.get(name) == FROM_DEFAULT:
            message = f"{subject} not stated; the default {value} will be used."
        elif drafter.sources.get(name) == FROM_GUESS:
            message = f"{subject} a default or a guess ({value}): the source of the conversion did not say."
        else:
            continue  # the reading has reported its doubt
        yield Finding(Code.VALUE_ASSUMED, message, "warning", fix=fix)


def _check_folder(source: Source | None, role: str) -> Iterator[Finding]:
    if not source:
        return
    if whole := whole_file_beside_index(source):
        message = f"The {role} {source.name} holds both {whole} and an index; the shards are used, as by the engines."
        yield Finding(Code.TWO_SETS_OF_WEIGHTS, message, "warning")
    elif rivals := listing(rival_files(source)):
        message = f"The {role} {source.name} holds its tensors again in {rivals}, which engines load too."
        yield Finding(Code.TWO_SETS_OF_WEIGHTS, message, consequence="Either set may be served.", undecided=True)


def check_target(target: Target) -> list[Finding]:
    return [] if target.bare else list(_check_folder(target.source, "target"))


def _check_aux_layers(drafter: Drafter, target: Target) -> Iterator[Finding]:
    aux_layers, count, depth = list(drafter.method.aux_layers), drafter.method.num_aux_layers, target.num_layers
    if (
        len(aux_layers) == count
        and aux_layers == sorted(set(aux_layers))
        and all(0 <= aux_layer <= depth for aux_layer in aux_layers)
    ):
        return
    if len(aux_layers) != count:
        message = f"fc takes {count} states, but there are {len(aux_layers)} auxiliary layers, {aux_layers}."
    elif drafter.sources.get("taps") == FROM_DEFAULT:
        message = (
            f"A target of {depth} layers is too shallow for the default auxiliary layers, which come to {aux_layers}."
        )
    else:
        message = f"The auxiliary layers {aux_layers} repeat, or lie outside the target's layer ids 0 to {depth}."
    valid = ",".join(map(str, spread_aux_layers(count, depth)))
    fix = f"Pass the layers that it was trained on; --taps {valid} would be valid. `eaglekit diagnose` can search."
    expected = f"{count} distinct layer ids from 0 to {depth}"
    yield Finding(Code.TAPS_INVALID, message, expected=expected, found=str(aux_layers), fix=fix)


def _check_hidden_size(drafter: Drafter, target: Target) -> Iterator[Finding]:
    ours, theirs = drafter.target_hidden_size, target.hidden_size
    if ours != theirs:
        sizes = f"the drafter reads states of width {ours}, but {target.name} has a hidden_size of {theirs}"
        yield Finding(Code.WRONG_TARGET, f"Wrong target: {sizes}.", expected=str(ours), found=str(theirs))


def _check_vocab_size(drafter: Drafter, target: Target) -> Iterator[Finding]:
    ours, theirs = drafter.vocab_size, target.vocab_size
    most_padding = max(63, theirs // 100)
    sizes = f"the drafter's vocab_size is {ours} and the target's is {theirs}"
    if abs(ours - theirs) > most_padding:
        yield Finding(Code.WRONG_TARGET, f"Wrong target: {sizes}.", expected=str(ours), found=str(theirs))
    elif ours != theirs:
        message = f"The vocabularies differ by padding or added tokens: {sizes}."
        yield Finding(Code.VOCABULARY_PADDED, message, "warning", expected=str(ours), found=str(theirs))


def _check_own_vocab_weight(
    drafter: Drafter, which: VocabWeight, target: Target, overrides: Overrides
) -> Iterator[Finding]:
    """The target's own is read only where that can tell something."""
    equality = partial(compare_with_target, drafter, which, target, sample=True)
    may_be_shared = which == "embedding" and drafter.hidden_size == target.hidden_size
    if may_be_shared and equality() not in (None, "different"):
        message = f"The drafter's embedding is {equality()} to the target's."
        fix = "Nothing is wrong; --embeddings tie would drop the copy."
        yield Finding(Code.OWN_EMBEDDING, message, "info", consequence="None.", fix=fix)
        return
    is_vouched_for = getattr(overrides, which) == "own"
    how = None if is_vouched_for else initialisation(drafter.weights[VOCAB_WEIGHTS[which]], of_any_deviation=True)
    if how and equality() in (None, "different"):
        fix = f"If it was never trained, pass --set {which}=target. `eaglekit validate` settles it by measuring."
        yield Finding(Code.UNTRAINED, f"The drafter's {which} looks untrained: {how}.", fix=fix, undecided=True)
    elif may_be_shared and equality():
        yield Finding(Code.OWN_EMBEDDING, "The drafter's embedding differs from the target's.", "warning")


def _check_vocab_weights(drafter: Drafter, target: Target, overrides: Overrides) -> Iterator[Finding]:
    for which, name in VOCAB_WEIGHTS.items():
        if name in drafter.weights:
            yield from _check_own_vocab_weight(drafter, which, target, overrides)
        elif drafter.hidden_size != target.hidden_size:
            obstacle = f"at width {drafter.hidden_size} cannot share the target's {target.hidden_size}"
            message = f"The drafter has no {name}, and {obstacle}."
            yield Finding(Code.EMBEDDING_MISSING, message, expected=name, found="nothing")


def check_drafter(trained: Trained, target: Target | None, overrides: Overrides) -> list[Finding]:
    drafter = trained.drafter
    inventory = list(check_inventory(trained))
    findings = [*trained.findings, *inventory]
    findings += _check_config(trained)
    findings += _check_guesses(trained)
    findings += check_mask_token(drafter, target)
    findings += check_values(trained)
    findings += _check_folder(trained.checkpoint.source, "drafter")
    findings += [Finding(Code.LOSSY, loss, "warning", fix=_COMPARE) for loss in trained.losses]
    if target is None:
        return findings
    fit = [*_check_hidden_size(drafter, target), *_check_vocab_size(drafter, target), *check_depth(drafter, target)]
    findings += check_target(target) + fit
    if not errors(fit):
        findings += _check_aux_layers(drafter, target)
        if not unmeasurable(inventory):
            findings += _check_vocab_weights(drafter, target, overrides)
    return findings


def examine(checkpoint: Checkpoint, overrides: Overrides, target: Target | None) -> tuple[Trained, list[Finding]]:
    """The drafter as trained, and the findings that hold whatever the engine."""
    with naming(checkpoint.name, overrides.config, target and target.name):
        trained = read_drafter(checkpoint, overrides, target)
        return trained, check_drafter(trained, target, overrides) + check_overrides(trained, overrides, target)


def open_drafter(
    name: str | os.PathLike[str], overrides: Overrides, target: Target | None, *, download: bool = False
) -> tuple[Trained, list[Finding]]:
    return examine(open_checkpoint(name, config=overrides.config, download=download), overrides, target)
