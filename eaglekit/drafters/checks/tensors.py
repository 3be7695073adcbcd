"""Rules on the tensors themselves: all present, none unknown, of the right shape, finite and trained."""

import re
from collections.abc import Iterator

from eaglekit.drafters.checks.noise import holds_only_zeros, initialisation
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target, VocabWeight
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP, Role, Weight
from eaglekit.findings import Code, Finding, listing
from eaglekit.io.tensors import FLOATS, Equality, Tensor

_SMALL_BYTES = 64 << 10  # what is read of a remote checkpoint

VOCAB_WEIGHTS: dict[VocabWeight, str] = {"embedding": EMBEDDING, "head": HEAD}


def _as_stored(trained: Trained, name: str) -> str:
    """A tensor's name in these files, also for one that they lack."""
    midlayer = any("midlayer." in stored for stored in trained.stored_names.values())
    return trained.stored_names.get(name) or (name.replace("layers.0.", "midlayer.") if midlayer else name)


def _check_missing(trained: Trained) -> Iterator[Finding]:
    missing = trained.drafter.missing_weights()
    if lost := listing(_as_stored(trained, weight.name) for weight in missing if not weight.is_switched_norm):
        yield Finding(Code.TENSOR_MISSING, f"Missing tensor: {lost}.", expected=lost, found="nothing")
    for option in dict.fromkeys(weight.option for weight in missing if weight.is_switched_norm):
        norms = listing(weight.name for weight in missing if weight.option == option)
        message = f"{option} is true, but its tensor is missing: {norms}."
        fix = f"If the drafter was trained without it, pass --set {option}=false; `eaglekit diagnose` can tell."
        yield Finding(Code.NORM_MISSING, message, expected=norms, found="nothing", fix=fix)


def _check_form(weight: Weight, tensor: Tensor, stored_name: str) -> Iterator[Finding]:
    if tensor.shape != weight.shape:
        expected, found = str(list(weight.shape)), str(list(tensor.shape))
        message = f"{stored_name} has the shape {found}, but the config implies {expected}."
        yield Finding(Code.TENSOR_SHAPE, message, expected=expected, found=found)
    elif weight.role is not Role.INDEX and tensor.dtype not in FLOATS:
        message = f"{stored_name} holds {tensor.dtype} values, but no quantization config explains them."
        yield Finding(Code.TENSOR_SHAPE, message, expected="floating point", found=tensor.dtype)


def check_inventory(trained: Trained) -> Iterator[Finding]:
    tensors, expected = trained.drafter.weights, trained.drafter.expected
    yield from _check_missing(trained)
    if unknown := listing(_as_stored(trained, name) for name in tensors if name not in expected):
        yield Finding(Code.TENSOR_UNKNOWN, f"Unknown tensor: {unknown}.", found=unknown)
    for name, tensor in tensors.items():
        if name in expected:
            yield from _check_form(expected[name], tensor, _as_stored(trained, name))


def _is_vital(weight: Weight) -> bool:
    """Trainers start some others, such as a Markov head, at zero, and the drafter works if they stay there."""
    if weight.role is Role.MATRIX:
        return bool(re.match(r"fc\.|layers\.\d+\.(self_attn|mlp)\.", weight.name))
    return weight.role is Role.NORM or weight.name in (EMBEDDING, HEAD)


def _is_finite(tensor: Tensor) -> bool:
    if tensor.remote and (tensor.nbytes > _SMALL_BYTES or tensor.parts):
        return True
    stored = tensor.parts.values() if tensor.parts else [tensor]
    return all(part.is_finite(sample=True) for part in stored)


def check_values(trained: Trained) -> Iterator[Finding]:
    """Large tensors are sampled; `convert` and `validate` go on to read every value. The embedding and the head may
    be copies of the target's, so whether they are noise is asked beside the target."""
    broken, zeros = [], []
    noise: list[str] = []
    for name, tensor in trained.drafter.weights.items():
        weight = trained.drafter.expected.get(name)
        if not _is_finite(tensor):
            broken.append(_as_stored(trained, name))
        elif not weight or not _is_vital(weight):
            continue
        elif holds_only_zeros(tensor):
            zeros.append(_as_stored(trained, name))
        elif weight.role is Role.MATRIX and (how := initialisation(tensor, of_any_deviation=name == "fc.weight")):
            noise.append(_as_stored(trained, name) if noise else f"{_as_stored(trained, name)} ({how})")
    if broken:
        yield Finding(Code.NOT_FINITE, f"{listing(broken)} holds NaN or infinite values.", found=listing(broken))
    if zeros:
        fix = "Export the checkpoint again from training; a lost weight cannot be rebuilt."
        yield Finding(Code.UNTRAINED, f"These weights are all zeros: {listing(zeros)}.", found=listing(zeros), fix=fix)
    if noise:
        yield Finding(Code.UNTRAINED, f"These weights look as if never trained: {listing(noise)}.", undecided=True)


def compare_with_target(drafter: Drafter, which: VocabWeight, target: Target, *, sample: bool) -> Equality | None:
    """A head with a token map is never the target's."""
    if which == "head" and TOKEN_MAP in drafter.weights:
        return "different"
    return target.compare_vocab_weight(drafter.weights[VOCAB_WEIGHTS[which]], which, sample=sample)
