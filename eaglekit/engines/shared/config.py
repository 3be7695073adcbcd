"""A flat config as transformers hands it to an engine: with the defaults of its `model_type`, whatever was trained."""

from dataclasses import replace

from eaglekit.drafters.layouts.mistral import flatten_mistral
from eaglekit.drafters.layouts.names import reorder_pairs
from eaglekit.drafters.layouts.unsupported import FAMILIAR_MODEL_TYPES
from eaglekit.drafters.spec.weights import HEAD
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.release import DrafterClass, Fact, Release
from eaglekit.findings import Code, listing
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.text import Json
from eaglekit.nn.rope import DEFAULT_THETA

_LLAMA: Json = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}
_QWEN: Json = {"vocab_size": 151936, "num_key_value_heads": 32, "max_position_embeddings": 32768}
_MISTRAL: Json = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "intermediate_size": 14336}
_DEEPSEEK: Json = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
}
_DEFAULTS: dict[str, Json] = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), _DEEPSEEK),
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5},
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    "llama4_text": {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": True},
}
_NO_MODEL_TYPE = "cannot load a config without model_type."
_UNKNOWN_MODEL_TYPE = "cannot load a config of model_type {}, which transformers does not know."
_THETAS = {"mixtral": 1e6, "llama4_text": 5e5, "gpt_oss": 1.5e5}


def default_theta(config: Fields) -> float:
    return _THETAS.get(config.text("model_type") or "", DEFAULT_THETA)


def require_transformers_files(loading: Loading) -> None:
    checkpoint = loading.checkpoint
    fix = f"Convert it with --engine {loading.release.engine}."
    if checkpoint.container in ("gguf", "training state"):
        raise loading.out_of_scope(f"does not load a drafter from a {checkpoint.container} file.", fix)
    if checkpoint.source and "config.json" not in checkpoint.source.files and not checkpoint.is_mistrals:
        raise loading.stop(Code.ENGINE_CONFIG, "needs a config.json beside the weights.", fix=fix)


def _with_qwen_windows(config: Fields) -> Fields:
    """Qwen's configs derive `layer_types` from three other fields."""
    window = config.values.get("sliding_window", 4096) if config.flag("use_sliding_window") else None
    first_sliding = config.integer("max_window_layers") if "max_window_layers" in config else 28
    derived = [
        "sliding_attention" if window and layer >= (first_sliding or 0) else "full_attention"
        for layer in range(config.required_size("num_hidden_layers", limits.LAYERS))
    ]
    return config.with_values({"sliding_window": window, "layer_types": config.texts("layer_types") or derived})


def reads_model_type(release: Release, model_type: str) -> bool:
    if model_type in FAMILIAR_MODEL_TYPES or model_type in release.fact(Fact.MODEL_TYPES):
        return True
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # slow, so only as a last resort

    return model_type in CONFIG_MAPPING_NAMES


def check_model_type(loading: Loading, config: Fields) -> None:
    """For a config whose class is not found. The engine stops on this before it looks for one."""
    model_type = config.text("model_type")
    own = (name for each in loading.release.classes_of(loading.trained.method.kind) for name in each.model_types)
    if not model_type:
        loading.fails_to_start(Code.ENGINE_CONFIG, _NO_MODEL_TYPE)
    elif model_type not in own and not reads_model_type(loading.release, model_type):
        loading.fails_to_start(Code.ENGINE_CONFIG, _UNKNOWN_MODEL_TYPE.format(model_type), found=model_type)


def with_defaults(loading: Loading, config: Fields, drafter_class: DrafterClass, *, is_bare: bool = False) -> Fields:
    """A bare config is not built as its family's class, and so has none of that family's defaults and checks."""
    model_type = config.text("model_type")
    if not model_type:
        raise loading.stop(Code.ENGINE_CONFIG, _NO_MODEL_TYPE)
    if model_type in drafter_class.refused_model_types:
        predicate = f"takes a drafter of model_type {model_type} for an MTP head."
        raise loading.stop(Code.ENGINE_CONFIG, predicate, expected=drafter_class.model_types[0], found=model_type)
    if model_type not in drafter_class.model_types and not reads_model_type(loading.release, model_type):
        predicate = _UNKNOWN_MODEL_TYPE.format(model_type)
        raise loading.stop(Code.ENGINE_CONFIG, predicate, expected="llama", found=model_type)
    family = "" if is_bare else model_type
    if is_bare and (absent := listing(key for key in _LLAMA if key not in config and key != "max_position_embeddings")):
        loading.fails_to_start(Code.ENGINE_CONFIG, f"has no default for {absent} in this layout.")
    config = Fields(_LLAMA | _DEFAULTS.get(family, {}) | dict(config.values), config.name, config.prefix)
    hidden_size = config.required_size("hidden_size")
    num_heads = config.required_size("num_attention_heads")
    if loading.release.transformers >= 5 and family == "llama" and hidden_size % num_heads:
        predicate = f"refuses a Llama config whose {num_heads} heads do not divide its width, {hidden_size}."
        loading.fails_to_start(Code.ENGINE_CONFIG, predicate)
    if config.values.get("target_hidden_size", 0) is None and not drafter_class.takes_null_width:
        predicate = "fails on target_hidden_size: null."
        loading.fails_to_start(Code.ENGINE_CONFIG, predicate, expected="a number or no field")
    return _with_qwen_windows(config) if family in ("qwen2", "qwen3") else config


def translated(checkpoint: Checkpoint) -> Checkpoint:
    """Under the other names that the engines' classes for it take, and with RoPE's pairs in two halves."""
    flat = flatten_mistral(checkpoint)
    config = flat.config
    head_dim = config.size("head_dim") or config.required_size("hidden_size") // config.required_size(
        "num_attention_heads"
    )
    tensors = reorder_pairs(
        fold_quantized(flat.tensors, read_quantization(config, None)), head_dim or 1, interleave=False
    )
    return replace(flat, tensors={name if name == HEAD else f"model.{name}": each for name, each in tensors.items()})
