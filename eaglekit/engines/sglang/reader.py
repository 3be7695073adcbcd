"""The drafter that SGLang builds, and the command that serves it. Unknown and missing tensors are both silent."""

import json
import shlex
from dataclasses import replace

from eaglekit.engines import taps, weights
from eaglekit.engines.building import build_layers, stated_taps
from eaglekit.engines.config import require_transformers_files, with_defaults
from eaglekit.engines.quantization import check_scope, runtime_modules
from eaglekit.engines.reading import Deployment, Launch, Loading
from eaglekit.engines.release import DrafterClass, Fault, Release
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import fold_quantized, read_quantization
from eaglekit.findings import Code, listing
from eaglekit.spec.attention import AttentionPattern
from eaglekit.spec.drafter import Drafter
from eaglekit.spec.weights import EMBEDDING, HEAD, TOKEN_MAP


def _find_class(loading: Loading) -> DrafterClass:
    config, kind = loading.checkpoint.config, loading.deployment.trained.method.kind
    registered = {name: each for each in loading.release.classes_of(kind) for name in each.architectures}
    names = config.texts("architectures")
    if "speculators_model_type" not in config:
        for name in names:
            if name in registered:
                return registered[name]
    found = listing(names) or "no architectures"
    predicate = f"registers no {kind} drafter under {found}; a plain name would select the ordinary model."
    raise loading.stop(Code.ARCHITECTURE, predicate, expected=next(iter(registered), "a class for it"), found=found)


def _launch_window(trained: Drafter) -> int | None:
    """One launch option sets the window, for every layer, and only EAGLE-3's class takes it."""
    windows = set(trained.attention.windows)
    return windows.pop() if len(windows) == 1 and trained.method.kind == "eagle3" else None


def _with_attention(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    window = _launch_window(loading.deployment.trained)
    if window:
        loading.warn(Code.ENGINE_OPTION, "applies the sliding window only with the printed command's option.")
    rope = replace(drafter.attention.rope, partial=config.positive("partial_rotary_factor") or 1.0)
    return drafter.with_options(rope=rope, patterns=(AttentionPattern(window),) * drafter.num_layers)


def _asked_taps(loading: Loading, config: Fields, drafter: Drafter, drafter_class: DrafterClass) -> tuple[int, ...]:
    ids = stated_taps(config, drafter_class, shifted=False)
    if not ids:
        return loading.target.default_taps
    if max(ids) == loading.target.num_layers and loading.has(Fault.UNSHIFTED_TAPS_AT_DEPTH, drafter):
        return ids
    if ids[0] != 1 and loading.has(Fault.UNSHIFTED_TAPS_UNLESS_FROM_ONE, drafter):
        return ids
    return stated_taps(config, drafter_class)


def _settle_head(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    if config.flag("tie_word_embeddings"):
        predicate = "makes the embedding the head, and drops the trained head."
        loading.loses_acceptance(Code.TIED_HEAD, predicate, expected="false", found="true")
        return weights.share_head(loading, replace(drafter.without(TOKEN_MAP), draft_vocab_size=drafter.vocab_size))
    if config.size("draft_vocab_size") is None:
        return weights.share_head(loading, drafter)
    return weights.leave_uninitialised(loading, drafter, [HEAD])


def _settle_tables(loading: Loading, config: Fields, drafter: Drafter) -> Drafter:
    if not drafter.method.has_draft_vocabulary:
        return drafter.without(EMBEDDING, HEAD, TOKEN_MAP)
    drafter = _settle_head(loading, config, drafter)
    weights.check_token_map(loading, drafter)
    return weights.share_embedding_unless_narrow(loading, drafter)


def _check_context(loading: Loading, drafter: Drafter) -> None:
    ours, theirs = drafter.context_length, loading.target.context_length
    if theirs and ours < theirs:
        predicate = f"refuses a drafter whose context, {ours}, is shorter than the target's {theirs}."
        loading.fails_to_start(Code.CONTEXT, predicate, expected=str(theirs), found=str(ours))


def build(loading: Loading) -> Drafter:
    checkpoint = loading.checkpoint
    require_transformers_files(loading)
    drafter_class = _find_class(loading)
    config = with_defaults(loading, checkpoint.config)
    drafter = _with_attention(loading, config, build_layers(loading, config, drafter_class))
    drafter = replace(drafter, quantization=read_quantization(config, checkpoint.modelopt))
    tensors = weights.renamed(fold_quantized(checkpoint.tensors, drafter.quantization), drafter_class)
    drafter = weights.load_weights(loading, drafter, tensors, drafter_class)
    if drafter.method.tap_count:
        taps.check_family(loading, drafter)
        drafter = taps.capture(loading, drafter, _asked_taps(loading, config, drafter, drafter_class))
        taps.check_fc_is_applied(loading, drafter)
    drafter = _settle_tables(loading, config, drafter)
    _check_context(loading, drafter)
    check_scope(loading, drafter, runtime_modules(drafter_class, drafter, loading.target), owner="drafter")
    return drafter


def launch_command(_: Release, deployment: Deployment, launch: Launch) -> str:
    drafter, target, serving = deployment.trained, deployment.target, deployment.serving
    words = ["python", "-m", "sglang.launch_server", "--model-path", launch.target]
    words += ["--speculative-algorithm", drafter.method.kind.upper()]
    words += ["--speculative-draft-model-path", launch.draft]
    words += ["--speculative-num-steps", str(launch.k)]
    words += ["--speculative-eagle-topk", "1"]
    words += ["--speculative-num-draft-tokens", str(launch.k + 1)]
    if target.quantization and not drafter.quantization:
        words += ["--speculative-draft-model-quantization", "unquant"]
    if window := _launch_window(drafter):
        words += ["--speculative-draft-window-size", str(window)]
    if serving.hf_overrides:
        words += ["--json-model-override-args", json.dumps(serving.hf_overrides)]
    if serving.pipeline_parallel:
        words += ["--pp-size", "2"]
    if target.revision:
        words += ["--revision", target.revision]
    return shlex.join(words)
