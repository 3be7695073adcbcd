"""vLLM beyond the drafter's weights: context, cache geometry, images, and the scope of quantization."""

import re
from pathlib import PurePath

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.faults import family_of, missing_image_field, needs_equal_pages
from eaglekit.engines.releases.release import DrafterClass, Fact, Fault
from eaglekit.engines.shared.quantization import Module, as_quantized, has_quantized_qkv, modelopt_entries, with_ignored
from eaglekit.findings import Code
from eaglekit.io.fields import Fields

_OWN_LAYER = re.compile(r"^layers\.(\d{1,4})")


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


def _is_dealt_into_groups(loading: Loading, drafter: Drafter) -> bool:
    """Its layers join the target's full ones, which are split once they are 1.5 times as many as the sliding ones."""
    attention, target = drafter.attention, loading.target
    is_alike = (attention.num_kv_heads, attention.head_dim) == (target.num_kv_heads, target.head_dim)
    joins = is_alike and not any(attention.windows)
    sliding = target.text.texts("layer_types").count("sliding_attention")
    if not sliding and target.model_type in ("gemma2", "gpt_oss"):  # they alternate
        sliding = target.num_layers // 2
    return joins and drafter.num_layers > 1 and 0 < 1.5 * sliding <= target.num_layers - sliding + drafter.num_layers


def _check_cache_pages(loading: Loading, drafter: Drafter) -> None:
    attention, target = drafter.attention, loading.target
    if len(set(attention.windows)) > 1 and loading.has(Fault.ONE_CACHE_GROUP):
        loading.fails_to_start(Code.ENGINE_OPTION, "cannot run draft layers with different windows.")
    elif loading.has(Fault.ONE_CACHE_GROUP) and _is_dealt_into_groups(loading, drafter):
        loading.fails_to_start(Code.KV_GEOMETRY, "deals the draft layers into several cache groups, and needs one.")
    if attention.kv_size == target.kv_size or not needs_equal_pages(loading.release, drafter, target):
        return
    ours = f"{attention.num_kv_heads} kv heads of {attention.head_dim}"
    theirs = f"{target.num_kv_heads} kv heads of {target.head_dim}"
    fix = "" if attention.head_dim == target.head_dim else "head_dim cannot be converted."
    predicate = f"cannot page the drafter's {ours} beside the {theirs} of a target with mixed attention."
    loading.fails_to_start(Code.KV_GEOMETRY, predicate, expected=theirs, found=ours, fix=fix)


def _check_cpu_heads(loading: Loading, drafter: Drafter) -> None:
    ours, theirs = drafter.attention.num_kv_heads, loading.target.num_heads
    if loading.release.runner == "cpu" and loading.has(Fault.PLANS_WITH_TARGETS_HEADS) and ours > theirs:
        loading.crashes(Code.KV_GEOMETRY, f"divides the target's {theirs} heads among the drafter's {ours} kv heads.")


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


def _with_mapped_exclusions(loading: Loading, drafter: Drafter) -> Drafter:
    quantization = drafter.quantization
    if not quantization or quantization.method != "modelopt" or not loading.has(Fault.MAPS_EXCLUSIONS):
        return drafter
    first = loading.target.num_layers
    entries = modelopt_entries(quantization)
    names = [_OWN_LAYER.sub(lambda found: f"model.layers.{first + int(found[1])}", entry) for entry in entries]
    listed = with_ignored(quantization, [Module(name, "") for name in names])
    return drafter.with_options(quantization=listed)


def _check_qkv_is_plain(loading: Loading, drafter: Drafter) -> None:
    if loading.has(Fault.SLICES_QKV_WEIGHT) and has_quantized_qkv(drafter):
        predicate = "cuts the context's k and v out of a plain matrix, and finds q, k and v quantized."
        loading.fails_to_start(Code.QUANTIZATION_SCOPE, predicate)


def check_serving(loading: Loading, config: Fields, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    _check_context(loading, drafter)
    _check_cache_pages(loading, drafter)
    _check_cpu_heads(loading, drafter)
    _check_launch_options(loading, drafter)
    _check_qkv_is_plain(loading, drafter)
    packed = [name.removesuffix(".qweight") for name in loading.checkpoint.tensors if name.endswith(".qweight")]
    listed = _with_mapped_exclusions(loading, drafter)
    return as_quantized(loading, config, listed, drafter_class, inferred=packed or None)
