"""SGLang beyond the drafter's weights: its path, its context and its dtype."""

from dataclasses import replace

from eaglekit.engines.loading import Loading
from eaglekit.engines.reading import AS_PRINTED, Stop
from eaglekit.engines.releases.release import Fault
from eaglekit.engines.sglang.launch import default_dtype
from eaglekit.engines.shared.config import translated
from eaglekit.findings import Code
from eaglekit.io.fields import Fields


def _translate_mistral(loading: Loading, path: str) -> None:
    """Its YaRN for this format never has a gain."""
    words = ("eagle", "mistral") if loading.has(Fault.NEEDS_MISTRAL_IN_PATH) else ("eagle",)
    if not all(word in path for word in words):
        predicate = f"takes params.json for a drafter's only if the path holds {' and '.join(map(repr, words))}."
        if loading.has(Fault.NEEDS_MISTRAL_IN_PATH):
            raise loading.stop(Code.METHOD_GUESSED, predicate, fix="Serve it from such a path.")
        # It builds a whole Mistral model from these files, and drafts with that.
        loading.loses_acceptance(Code.ARCHITECTURE, predicate, fix="Serve it from such a path.")
        raise Stop
    params = loading.checkpoint.config
    if params.values.get("yarn"):
        params = params.with_values({"yarn": {**params.section("yarn").values, "apply_scale": False}})
    loading.checkpoint = translated(replace(loading.checkpoint, config=params))


def choose_format(loading: Loading) -> None:
    source = loading.checkpoint.source
    path = source.name.lower() if source else ""
    if loading.checkpoint.is_mistrals:
        _translate_mistral(loading, path)
    elif "eagle" in path and "mistral" in path and loading.has(Fault.GUESSES_MISTRAL_FORMAT):
        predicate = "finds 'eagle' and 'mistral' in this path, and so looks for Mistral's params.json."
        raise loading.stop(Code.METHOD_GUESSED, predicate, fix="Serve it from a path without both words.")


def served_context(config: Fields) -> int:
    """It multiplies by RoPE's factor, unless the scaling has an original context of its own."""
    context = config.size("max_sequence_length") or config.size("max_position_embeddings") or 2048
    scaling = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    kind = scaling.text("rope_type") or scaling.text("type")
    if kind in ("llama3", "yarn", "longrope") or "original_max_position_embeddings" in scaling:
        return context
    return int(context * (scaling.positive("factor") or 1))


def check_context(loading: Loading, config: Fields) -> None:
    ours, theirs = served_context(config), served_context(loading.target.text)
    if ours < theirs:
        predicate = f"refuses a drafter whose context, {ours}, is shorter than the target's {theirs}."
        loading.fails_to_start(Code.CONTEXT, predicate, expected=str(theirs), found=str(ours))


def check_dtype(loading: Loading, config: Fields) -> None:
    stated = config.text("dtype") or config.text("torch_dtype") or "float32"
    ours, theirs = stated.replace("float32", "float16"), default_dtype(loading.target)
    if ours != theirs:
        predicate = f"runs this drafter in {ours} beside a target in {theirs}, and crashes, unless it is given --dtype."
        loading.warn(Code.ENGINE_CONFIG, predicate, fix=AS_PRINTED)
