"""What differs between a drafter and the one that it was made from, apart from the safe transforms."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from eaglekit.conversion.transforms.biases import with_fc_bias_folded
from eaglekit.conversion.transforms.blocks import lacks_markov_head, with_idle_markov_head, with_pairs_in_halves
from eaglekit.conversion.transforms.config import with_usual_pairs
from eaglekit.conversion.transforms.kv_heads import with_kv_heads
from eaglekit.conversion.transforms.vocabulary import with_vocabulary
from eaglekit.drafters.checks.tensors import VOCAB_WEIGHTS, compare_with_target
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import TOKEN_MAP
from eaglekit.engines.catalogue import spans
from eaglekit.engines.compare import computing_options, read_as, shown, shown_patterns
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.reading import EngineReading, Verdict
from eaglekit.findings import Code, Finding, Severity, failures, listing
from eaglekit.io.tensors import Tensor, compare, floats, is_zero
from eaglekit.nn.patterns import shown_causality
from eaglekit.nn.rope import same_rotation

_LEAST_COSINE = 0.8


def _differs(name: str, *, source: object, found: object) -> Finding:
    message = f"{name} is {shown(found)}, but in the source it is {shown(source)}."
    return Finding(Code.SOURCE_DIFFERS, message, expected=shown(source), found=shown(found))


def _options(drafter: Drafter) -> dict[str, object]:
    return computing_options(drafter) | {
        "taps": list(drafter.method.layer_ids),
        "attention": shown_patterns(drafter),
        "causality": shown_causality(drafter.attention.patterns),
        "activation": drafter.mlp.activation,
        "rms_norm_eps": f"{drafter.rms_norm_eps:g}",
    }


def _compare_options(source: Drafter, drafter: Drafter) -> Iterator[Finding]:
    ours = _options(drafter)
    for name, value in _options(source).items():
        if name in ours and ours[name] != value:
            yield _differs(name, source=value, found=ours[name])
    if not same_rotation(source.attention.rope, drafter.attention.rope, source.attention.head_dim):
        yield _differs("RoPE", source=source.attention.rope, found=drafter.attention.rope)
    if not np.array_equal(source.token_ids(), drafter.token_ids()):
        yield Finding(Code.SOURCE_DIFFERS, "d2t maps the head's rows to other tokens than in the source.")


def _alike(source: Drafter, drafter: Drafter, target: Target) -> tuple[Drafter, Drafter]:
    """Both in one form, as far as safe transforms can bring them to it."""
    kv_heads = math.lcm(source.attention.num_kv_heads, drafter.attention.num_kv_heads)
    folds = ("fc.bias" in source.weights) != ("fc.bias" in drafter.weights)

    def brought(each: Drafter) -> Drafter:
        each = with_vocabulary(each.with_embedding_for(target).with_mask_in_embedding(target), target.vocab_size)
        each = with_pairs_in_halves(with_usual_pairs(each))
        if lacks_markov_head(each) and lacks_markov_head(source) != lacks_markov_head(drafter):
            each = with_idle_markov_head(each)
        if folds and "fc.bias" in each.weights and each.method.can_fold_fc_bias():
            each = with_fc_bias_folded(each)
        return with_kv_heads(each, kv_heads)

    return brought(source), brought(drafter)


def _only_in(holder: Drafter, other: Drafter, target: Target) -> Iterator[str]:
    """Zeros for a bias and a copy of the target's embedding or head are as good as nothing."""
    copies = [
        name
        for which, name in VOCAB_WEIGHTS.items()
        if name in holder.weights and compare_with_target(holder, which, target, sample=True) != "different"
    ]
    for name in sorted(holder.weights.keys() - other.weights.keys() - {TOKEN_MAP, *copies}):
        if not (name.endswith(".bias") and is_zero(holder.weights[name])):
            yield name


def _is_requantized(first: Tensor, second: Tensor) -> bool:
    """Rounding to two bits still leaves most of a matrix's direction, where other weights share none of it."""
    if not (first.parts or second.parts) or first.shape != second.shape:
        return False
    ours, theirs = (floats(tensor.read(0, min(tensor.rows, 64)), np.float64).ravel() for tensor in (first, second))
    return bool(ours @ theirs >= _LEAST_COSINE * np.linalg.norm(ours) * np.linalg.norm(theirs))


def _compare_weights(source: Drafter, drafter: Drafter, target: Target) -> Iterator[Finding]:
    if lost := listing(_only_in(source, drafter, target)):
        yield Finding(Code.SOURCE_DIFFERS, f"Only the source has {lost}.", expected=lost, found="nothing")
    if added := listing(_only_in(drafter, source, target)):
        yield Finding(Code.SOURCE_DIFFERS, f"The source has no {added}.", expected="nothing", found=added)
    shared = sorted((source.weights.keys() & drafter.weights.keys()) - {TOKEN_MAP})
    changed = [
        name for name in shared if compare(source.weights[name], drafter.weights[name], sample=True) == "different"
    ]
    quantized = [name for name in changed if _is_requantized(source.weights[name], drafter.weights[name])]
    if quantized:
        message = f"Quantized, and so not equal to the source's: {listing(quantized)}."
        yield Finding(Code.SOURCE_DIFFERS, message, "warning", fix="Compare the two with `eaglekit validate`.")
    if others := listing(name for name in changed if name not in quantized):
        yield Finding(Code.SOURCE_DIFFERS, f"These weights differ from the source's: {others}.", found=others)


def compare_with_source(source: Trained, trained: Trained, target: Target) -> list[Finding]:
    """Both must be sound. Large tensors are sampled."""
    theirs, ours = _alike(source.drafter, trained.drafter, target)
    return [*_compare_options(theirs, ours), *_compare_weights(theirs, ours, target)]


def newly_misread(
    source: Trained, readings: Sequence[EngineReading], deployment: Deployment, severity: Severity
) -> Iterator[Finding]:
    """A copy can mean what its source does, and yet be read otherwise by an engine that reads the source rightly."""
    names_by_predicate: dict[str, list[str]] = {}
    for reading in (each for each in readings if each.verdict is Verdict.SILENT_LOSS):
        if read_as(reading.release, source.checkpoint, source.drafter, deployment).verdict is Verdict.FINE:
            for finding in failures(reading.findings):
                names_by_predicate.setdefault(finding.predicate or "", []).append(reading.release.name)
    for predicate, names in names_by_predicate.items():
        message = f"{listing(spans(names))} reads the source as it was trained. In these files it {predicate}"
        fix = "Convert these files, or the source, with `eaglekit convert`."
        yield Finding(Code.SOURCE_DIFFERS, message, severity, fix=fix)
