"""Rules on a drafter and its target that hold whatever the engine."""

from collections.abc import Iterable, Iterator

from eaglekit.drafter import EMBEDDING, HEAD, Drafter
from eaglekit.files.checkpoint import has_two_sets_of_weights, weights_entry
from eaglekit.files.source import Source
from eaglekit.findings import Code, Finding, errors
from eaglekit.layouts.canonical import GUESSED
from eaglekit.layouts.geometry import DEFAULT
from eaglekit.layouts.read import Trained
from eaglekit.rules.engine import against_target
from eaglekit.rules.tensors import check_inventory, check_values
from eaglekit.target import Target

# Errors in the files that the reading has already put right, so that `convert` can write the repair.
REPAIRED = frozenset({Code.MAP_MISSING, Code.MAP_ABSOLUTE, Code.CONFIG_EDITED})


def unrepaired(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in errors(findings) if finding.code not in REPAIRED]


def unmeasurable(findings: Iterable[Finding]) -> list[Finding]:
    """The errors after which there is no drafter to run."""
    return [finding for finding in unrepaired(findings) if finding.code is not Code.NORM_MISSING]


def spread_taps(count: int, layers: int) -> tuple[int, ...]:
    """Valid boundaries, evenly spread, for where the default is of no use."""
    if count > layers - 1:
        return tuple(range(min(count, layers + 1)))
    return tuple(1 + (layers - 2) * index // max(1, count - 1) for index in range(count))


def _check_config(trained: Trained) -> Iterator[Finding]:
    drafter = trained.drafter
    if trained.stated_layers not in (None, drafter.layers):
        message = f"num_hidden_layers is {trained.stated_layers}, but the tensors make {drafter.layers}."
        yield Finding(Code.LAYER_COUNT, message, "warning", str(drafter.layers), str(trained.stated_layers))
    if trained.stated_tied and HEAD in drafter.weights:
        message = "tie_word_embeddings is true, but the drafter has a head of its own."
        yield Finding(Code.TIED_HEAD, message, "warning", "false", "true")
    if drafter.draft_vocabulary != drafter.vocabulary and HEAD not in drafter.weights:
        message = f"The tensor lm_head.weight is missing, though draft_vocab_size is {drafter.draft_vocabulary}."
        yield Finding(Code.HEAD_MISSING, message, expected="lm_head.weight", found="nothing")


def _check_guesses(trained: Trained) -> Iterator[Finding]:
    drafter = trained.drafter
    # For each: how it is named, the value in use, and the option that states it.
    values = {
        "taps": ("The taps are", f"boundaries {list(drafter.taps) or '(2, N//2, N-3)'}", "--taps"),
        "rope": ("rope_theta is", f"{drafter.rope.theta:g}", "--rope-theta"),
        "eps": ("rms_norm_eps is", f"{drafter.eps:g}", "--draft-config"),
        "norm_before_residual": ("norm_before_residual is", "false", "--set norm_before_residual=true"),
        "token_map": ("What d2t holds is", "offsets", "--set token_map=absolute"),
    }
    for name in trained.guesses:
        subject, value, option = values[name]
        fix = f"If it was trained otherwise, pass {option}; `eaglekit diagnose` can search for the value."
        if drafter.sources.get(name) == DEFAULT:
            message = f"{subject} not stated; the default {value} will be used."
        elif drafter.sources.get(name) == GUESSED:
            message = f"{subject} a default or a guess ({value}): the source of the conversion did not say."
        else:
            continue  # the reading has reported its doubt
        yield Finding(Code.VALUE_ASSUMED, message, "warning", fix=fix)


def _check_folder(source: Source | None, *, role: str, used: str) -> Iterator[Finding]:
    if source and has_two_sets_of_weights(source):
        whole, index = weights_entry(source, whole_first=True), weights_entry(source)
        message = f"The {role} {source.name} holds both {whole} and the shards of {index}; {used} used here."
        yield Finding(Code.TWO_SETS_OF_WEIGHTS, message, "warning")


def check_target(target: Target) -> list[Finding]:
    return list(_check_folder(None if target.bare else target.source, role="target", used="the whole file is"))


def _check_taps(drafter: Drafter, target: Target) -> Iterator[Finding]:
    taps, count = drafter.taps, drafter.tap_count
    if (
        len(taps) == count == len(set(taps))
        and all(0 <= tap <= target.layers for tap in taps)
        and taps == tuple(sorted(taps))
    ):
        return
    if len(taps) != count:
        why = f"fc takes {count} states, but there are {len(taps)} taps, {list(taps)}"
    elif drafter.sources.get("taps") == DEFAULT:
        why = f"A target of {target.layers} layers is too shallow for the default taps, which come to {list(taps)}"
    else:
        why = f"The taps {list(taps)} repeat, or lie outside the target's boundaries 0 to {target.layers}"
    valid = ",".join(map(str, spread_taps(count, target.layers)))
    fix = f"Pass the boundaries that it was trained on; --taps {valid} would be valid. `eaglekit diagnose` can search."
    expected = f"{count} distinct boundaries from 0 to {target.layers}"
    yield Finding(Code.TAPS_INVALID, f"{why}.", expected=expected, found=str(list(taps)), fix=fix)


def _check_fit(drafter: Drafter, target: Target) -> Iterator[Finding]:
    if drafter.target_width != target.width:
        message = (
            f"Wrong target: the drafter reads states of width {drafter.target_width}, "
            f"but {target.name} has a hidden_size of {target.width}."
        )
        yield Finding(Code.WRONG_TARGET, message, expected=str(drafter.target_width), found=str(target.width))
    gap = abs(drafter.vocabulary - target.vocabulary)
    sizes = f"the drafter's vocab_size is {drafter.vocabulary} and the target's is {target.vocabulary}"
    expected, found = str(drafter.vocabulary), str(target.vocabulary)
    if gap > max(63, target.vocabulary // 100):
        yield Finding(Code.WRONG_TARGET, f"Wrong target: {sizes}.", expected=expected, found=found)
    elif gap:
        yield Finding(
            Code.VOCABULARY_PADDED, f"The vocabularies differ by padding: {sizes}.", "warning", expected, found
        )


def _check_tables(drafter: Drafter, target: Target) -> Iterator[Finding]:
    if drafter.width != target.width:
        for name in (name for name in (EMBEDDING, HEAD) if name not in drafter.weights):
            message = (
                f"The drafter has no {name}, and at width {drafter.width} cannot share the target's {target.width}."
            )
            yield Finding(Code.EMBEDDING_MISSING, message, expected=name, found="nothing")
    elif EMBEDDING in drafter.weights:
        equality = against_target(drafter.weights[EMBEDDING], "embedding", target, sample=True)
        if equality == "different":
            yield Finding(Code.OWN_EMBEDDING, "The drafter's embedding differs from the target's.", "warning")
        elif equality:
            message = f"The drafter's embedding is {equality} to the target's."
            fix = "Nothing is wrong; --embeddings tie would drop the copy."
            yield Finding(Code.OWN_EMBEDDING, message, "info", consequence="None.", fix=fix)


def check_drafter(trained: Trained, target: Target | None) -> list[Finding]:
    inventory = list(check_inventory(trained))
    findings = [
        *trained.findings,
        *inventory,
        *_check_config(trained),
        *_check_guesses(trained),
        *check_values(trained),
    ]
    if len(trained.checkpoint.files) > 1:
        findings += _check_folder(trained.checkpoint.source, role="drafter", used="the shards are")
    if target:
        findings += check_target(target)
        fit = list(_check_fit(trained.drafter, target))
        findings += fit
        if not errors(fit):
            findings += _check_taps(trained.drafter, target)
            findings += [] if unmeasurable(inventory) else _check_tables(trained.drafter, target)
    return findings
