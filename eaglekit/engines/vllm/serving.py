"""vLLM beyond the drafter's weights: context, cache geometry, images, and the scope of quantization."""

from pathlib import PurePath

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.faults import family_of, missing_image_field, needs_equal_pages
from eaglekit.engines.releases.release import DrafterClass, Fact, Fault
from eaglekit.engines.shared.quantization import check_scope, note_unknown_scope, runtime_modules
from eaglekit.engines.shared.weights import noise
from eaglekit.findings import Code


def _rotated_positions(drafter: Drafter) -> int:
    """The length of its RoPE cache."""
    rope = drafter.attention.rope
    if not rope.scaling or rope.kind not in ("linear", "dynamic", "yarn"):
        return drafter.context_length
    trained = rope.scaling.get("original_max_position_embeddings", drafter.context_length)
    return int(trained * rope.scaling["factor"])


def _check_context(loading: Loading, drafter: Drafter) -> None:
    ours, theirs = drafter.context_length, loading.target.context_length
    if not theirs or ours >= theirs:
        return
    sizes = {"expected": str(theirs), "found": str(ours)}
    is_scaled = drafter.attention.rope.kind in ("dynamic", "yarn", "longrope")
    if loading.has(Fault.STOPS_DRAFTING_AT_CONTEXT):
        loading.warn(Code.CONTEXT, f"stops drafting for a batch once a sequence nears {ours} tokens.", **sizes)
        loading.longest_request = ours
    elif loading.has(Fault.OVERRUNS_CONTEXT) and _rotated_positions(drafter) < theirs:
        predicate = f"reads outside the drafter's RoPE cache past {_rotated_positions(drafter)} tokens."
        loading.crashes(Code.CONTEXT, predicate, **sizes)
    elif is_scaled and loading.has(Fault.LOWERS_CONTEXT):
        loading.warn(Code.CONTEXT, f"lowers the server's maximum length to the drafter's {ours}.", **sizes)
        loading.longest_request = ours


def _check_cache_pages(loading: Loading, drafter: Drafter) -> None:
    attention, target = drafter.attention, loading.target
    if len(set(attention.windows)) > 1 and loading.has(Fault.ONE_CACHE_GROUP):
        loading.fails_to_start(Code.ENGINE_OPTION, "cannot run draft layers with different windows.")
    if attention.kv_size == target.kv_size or not needs_equal_pages(loading.release, drafter, target):
        return
    ours = f"{attention.num_kv_heads} kv heads of {attention.head_dim}"
    theirs = f"{target.num_kv_heads} kv heads of {target.head_dim}"
    fix = "" if attention.head_dim == target.head_dim else "head_dim cannot be converted."
    predicate = f"cannot page the drafter's {ours} beside the {theirs} of a target with mixed attention."
    loading.fails_to_start(Code.KV_GEOMETRY, predicate, expected=theirs, found=ours, fix=fix)


def _check_launch_options(loading: Loading, drafter: Drafter) -> None:
    field = missing_image_field(loading.release, loading.target)
    knows_it = family_of(loading.release, loading.target) in loading.release.fact(Fact.OWN_IMAGE_TOKEN)
    if field and not knows_it and loading.has(Fault.NEEDS_IMAGE_TOKEN_INDEX):
        loading.warn(Code.IMAGE_TOKEN, f"reads the target's {field}, so it starts only with the printed command.")
    source = loading.checkpoint.source
    path = PurePath(source.name).as_posix().lower() if source else ""
    if "eagle-" in path and loading.has(Fault.GUESSES_METHOD):
        predicate = f"guesses the method eagle from 'eagle-' in this path, unless told {drafter.method.kind}."
        loading.warn(Code.METHOD_GUESSED, predicate)


def _apply_quantization(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    """A plain weight that it takes for a quantized one becomes noise."""
    if not drafter_class.is_quantization_known:
        note_unknown_scope(loading, drafter)
        return drafter
    modules = runtime_modules(drafter_class, drafter, loading.target)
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
