"""A flat config as transformers hands it to an engine: with the defaults of its `model_type`, whatever was trained."""

from eaglekit.drafter import Attention, Drafter, Kind
from eaglekit.engines.reading import Log
from eaglekit.files import limits
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.files.text import Json
from eaglekit.findings import Code
from eaglekit.rope import read_rope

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
_DEFAULTS: dict[str, Json] = {
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5},
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    "llama4_text": {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": True},
}
_THETAS = {"mixtral": 1e6, "llama4_text": 5e5, "gpt_oss": 1.5e5}


def require_transformers_files(log: Log, checkpoint: Checkpoint) -> None:
    fix = f"Convert it with --engine {log.profile.engine}."
    if checkpoint.container in ("gguf", "training state"):
        raise log.out_of_scope(f"does not load a drafter from a {checkpoint.container} file.", fix)
    if checkpoint.source and "config.json" not in checkpoint.source.files:
        raise log.stop(Code.ENGINE_CONFIG, "needs a config.json beside the weights.", fix=fix)


def with_defaults(log: Log, config: Fields, *, modern: bool = True) -> Fields:
    model_type = config.text("model_type")
    if not model_type:
        raise log.stop(Code.ENGINE_CONFIG, "cannot load a config without model_type.")
    defaults = _LLAMA | _DEFAULTS.get(model_type, {})
    config = Fields(defaults | dict(config.values), config.name, config.prefix)
    width, heads = config.required_size("hidden_size"), config.required_size("num_attention_heads")
    if modern and model_type == "llama" and width % heads:
        log.refuse(Code.ENGINE_CONFIG, f"refuses a Llama config whose {heads} heads do not divide its width, {width}.")
    if "target_hidden_size" in config and config.size("target_hidden_size") is None:
        log.refuse(Code.ENGINE_CONFIG, "fails on target_hidden_size: null.", expected="a number or no field")
    if model_type in ("qwen2", "qwen3"):
        window = config.values.get("sliding_window", 4096) if config.flag("use_sliding_window") else None
        first = config.integer("max_window_layers") if "max_window_layers" in config else 28
        layers = range(config.required_size("num_hidden_layers", limits.LAYERS))
        types = [f"{'sliding' if window and layer >= (first or 0) else 'full'}_attention" for layer in layers]
        config = config.with_values({"sliding_window": window, "layer_types": config.texts("layer_types") or types})
    return config


def base_drafter(log: Log, config: Fields, kind: Kind, *, modern: bool = True) -> Drafter:
    """The Llama layers that every engine builds, before its own options."""
    width, heads = config.required_size("hidden_size"), config.required_size("num_attention_heads")
    context, vocabulary = config.required_size("max_position_embeddings"), config.required_size("vocab_size")
    theta = _THETAS.get(config.text("model_type") or "", 10000.0)
    inner = "intermediate_size_mlp" if config.text("model_type") == "llama4_text" else "intermediate_size"
    if config.text("hidden_act") != "silu":
        log.refuse(Code.ENGINE_OPTION, f"supports only silu, not hidden_act {config.text('hidden_act')}.")
    return Drafter(
        kind=kind,
        width=width,
        heads=heads,
        kv_heads=config.size("num_key_value_heads") or heads,
        head_dim=config.size("head_dim") or width // heads or 1,
        intermediate=config.size(inner) or 16384,
        attention=(Attention(),) * config.required_size("num_hidden_layers", limits.LAYERS),
        vocabulary=vocabulary,
        draft_vocabulary=(config.size("draft_vocab_size") if kind == "eagle3" else None) or vocabulary,
        target_width=(config.size("target_hidden_size") if kind == "eagle3" else None) or width,
        context=context,
        eps=config.positive("rms_norm_eps") or 1e-6,
        rope=read_rope(config, context, theta, modern=modern)[0],
        final_norm=kind == "eagle3",
    )


def biases(**present: object) -> frozenset[str]:
    return frozenset(group for group, has in present.items() if has)


def nested_taps(config: Fields) -> tuple[int, ...]:
    return config.section("eagle_config").integers("eagle_aux_hidden_state_layer_ids")


def stated_tap_count(config: Fields) -> int:
    """How vLLM and SGLang size fc. Neither looks at the top-level ids for it."""
    return config.size("num_aux_hidden_states", limits.LAYERS) or len(nested_taps(config)) or 3


def norm_before_fc(config: Fields) -> bool:
    nested = config.section("eagle_config")
    return bool((nested if "norm_before_fc" in nested else config).flag("norm_before_fc"))
