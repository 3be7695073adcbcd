"""vLLM beyond the drafter's weights: context, cache geometry, images, and the scope of quantization."""

from dataclasses import replace
from pathlib import PurePath

from eaglekit.engines.quantization import check_scope, runtime_modules
from eaglekit.engines.reading import Loading
from eaglekit.engines.release import DrafterClass, Fault
from eaglekit.engines.requirements import missing_image_field, needs_equal_pages, reuses_target_layer_names
from eaglekit.engines.weights import noise
from eaglekit.findings import Code
from eaglekit.spec.drafter import Drafter


def _check_context(loading: Loading, drafter: Drafter) -> None:
    ours, theirs = drafter.context_length, loading.target.context_length
    if not theirs or ours >= theirs:
        return
    sizes = {"expected": str(theirs), "found": str(ours)}
    is_scaled = drafter.attention.rope.kind in ("dynamic", "yarn", "longrope")
    if loading.has(Fault.STOPS_DRAFTING_AT_CONTEXT, drafter):
        loading.warn(Code.CONTEXT, f"stops drafting for a batch once a sequence nears {ours} tokens.", **sizes)
    elif is_scaled and loading.has(Fault.LOWERS_CONTEXT, drafter):
        loading.warn(Code.CONTEXT, f"lowers the server's maximum length to the drafter's {ours}.", **sizes)


def _check_cache_pages(loading: Loading, drafter: Drafter) -> None:
    attention, target = drafter.attention, loading.target
    if attention.kv_size == target.kv_size or not needs_equal_pages(loading.release, drafter, target):
        return
    ours = f"{attention.num_kv_heads} kv heads of {attention.head_dim}"
    theirs = f"{target.num_kv_heads} kv heads of {target.head_dim}"
    fix = "" if attention.head_dim == target.head_dim else "head_dim cannot be converted: use vLLM 0.32 or later."
    predicate = f"cannot page the drafter's {ours} beside the {theirs} of a target with mixed attention."
    loading.fails_to_start(Code.KV_GEOMETRY, predicate, expected=theirs, found=ours, fix=fix)


def _check_launch_options(loading: Loading, drafter: Drafter) -> None:
    field = missing_image_field(loading.release, loading.target)
    if field and loading.has(Fault.NEEDS_IMAGE_TOKEN_INDEX, drafter):
        loading.warn(Code.IMAGE_TOKEN, f"reads the target's {field}, so it starts only with the printed command.")
    source = loading.checkpoint.source
    path = PurePath(source.name).as_posix().lower() if source else ""
    if "eagle-" in path and loading.has(Fault.GUESSES_METHOD, drafter):
        predicate = f"guesses the method eagle from 'eagle-' in this path, unless told {drafter.method.kind}."
        loading.warn(Code.METHOD_GUESSED, predicate)


def _apply_quantization(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    """A plain weight that it takes for a quantized one becomes noise."""
    numbered_after = loading.target
    if reuses_target_layer_names(loading.release, drafter, loading.target, serving=loading.deployment.serving):
        numbered_after = replace(numbered_after, num_layers=numbered_after.num_layers // 2)
    modules = runtime_modules(drafter_class, drafter, numbered_after)
    if drafter_class.quantizable and drafter_class.quantizable.owner == "target":
        mangled = check_scope(loading, drafter, modules, owner="target")
    else:
        packed = [name.removesuffix(".qweight") for name in loading.checkpoint.tensors if name.endswith(".qweight")]
        mangled = check_scope(loading, drafter, modules, owner="drafter", inferred=packed or None)
    return drafter.with_weights({module.weight: noise(drafter.weights[module.weight].shape) for module in mangled})


def check_serving(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    _check_context(loading, drafter)
    _check_cache_pages(loading, drafter)
    _check_launch_options(loading, drafter)
    return _apply_quantization(loading, drafter, drafter_class)
