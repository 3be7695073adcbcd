"""The block drafter that TensorRT-LLM builds, and the options that serve it as it was measured."""

from dataclasses import replace

from eaglekit.drafters.dflash.config import NESTED, DFlash
from eaglekit.drafters.dflash2.config import DFlash2
from eaglekit.drafters.dspark.config import DSpark
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, TOKEN_MAP
from eaglekit.engines.deployment import Deployment
from eaglekit.engines.loading import Loading
from eaglekit.engines.reading import AS_PRINTED, Stop
from eaglekit.engines.releases.release import DrafterClass
from eaglekit.engines.shared import weights
from eaglekit.engines.shared.building import build_layers, stated_aux_layers
from eaglekit.engines.shared.capture import capture, check_pipeline
from eaglekit.engines.shared.config import with_defaults
from eaglekit.findings import Code
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import read_quantization
from eaglekit.io.tensors import NAMES, from_array, with_row
from eaglekit.io.text import Json
from eaglekit.nn.patterns import AttentionPattern

_DSPARK_KEYS = ("shift_label", "markov_rank", "markov_head_type", "causal", "mask_token_id", "target_layer_ids")
_FROM_SPECULATORS = ("markov_rank", "markov_head_type", "mask_token_id", "dtype", "torch_dtype")
_UNREAD_IN_SPECULATORS = ("rope_theta", "rope_scaling", "mlp_bias", "layer_types", "use_sliding_window", "dtype")
_MOST_TOKENS = 8192  # in one step, by default
_CONTEXT_BYTES = 8 << 30  # that the launch command leaves for the drafter's keys and values


def _from_speculators(loading: Loading, config: Fields) -> Fields:
    """It drops the windows, and does not read which row drafts first."""
    if config.text("speculators_model_type") != "dspark":
        raise loading.stop(Code.ARCHITECTURE, "reads the speculators layout only for DSpark.")
    layers = config.section("transformer_layer_config").values
    values = {key: value for key, value in layers.items() if key not in _UNREAD_IN_SPECULATORS}
    values |= {key: config.values[key] for key in _FROM_SPECULATORS if key in config}
    values["target_layer_ids"] = [index - 1 for index in config.integers("aux_hidden_state_layer_ids")]
    return Fields(values, config.name)


def _dspark_value(config: Fields, key: str) -> object:
    home, found = config.first_stated((f"dspark_config.{key}", f"{NESTED}.{key}", f"dspark_{key}", key))
    return home.values.get(found)


def _flat_config(loading: Loading, drafter_class: DrafterClass) -> Fields:
    """It builds the layers by a model's class that the config names, or else by `model_type`."""
    config = loading.checkpoint.config
    if "speculators_model_type" in config:
        config = _from_speculators(loading, config)
    others = [name for name in config.texts("architectures") if "For" in name and name != "Qwen3ForCausalLM"]
    if others or config.text("model_type") != "qwen3":
        name = others[0] if others else f"model_type {config.text('model_type')}"
        raise loading.stop_judging(f"is not covered by eaglekit for a block drafter of {name}.")
    if read_quantization(config, loading.checkpoint.modelopt):
        raise loading.stop_judging("is not covered by eaglekit with a quantized block drafter.")
    config = with_defaults(loading, config, drafter_class)
    if drafter_class.method != DSpark.name:
        return config
    found = {key: value for key in _DSPARK_KEYS if (value := _dspark_value(config, key)) is not None}
    return config.with_values({"markov_rank": 0} | found)


def _check_method(loading: Loading, config: Fields, method: object) -> None:
    if isinstance(method, DSpark):
        kind = (config.text("markov_head_type") or "vanilla").lower()
        if method.markov_rank and kind != "vanilla":
            raise loading.stop(Code.ENGINE_OPTION, f"has only the vanilla Markov head, not the {kind} one.")
        if config.flag("causal"):
            loading.fails_to_start(Code.ENGINE_OPTION, "refuses causal: true for DSpark.")
        return
    marks = ("shift_label", "use_confidence_head", "enable_confidence_head", "markov_rank")
    if mark := next((key for key in marks if _dspark_value(config, key)), None):
        loading.fails_to_start(Code.ENGINE_OPTION, f"refuses {mark} for DFlash, as a mark of DSpark.")
    if isinstance(method, DFlash2) and method.selector_top_k < 2:
        loading.fails_to_start(Code.ENGINE_OPTION, "needs a selector_top_k of 2 or more.")


def _patterns(loading: Loading, config: Fields, drafter: Drafter) -> tuple[AttentionPattern, ...]:
    """A window from `sliding_window` makes its layer causal, and one from `use_swa` does not. Only DFlash2 can say
    otherwise."""
    nested, kinds = config.section(NESTED), config.texts("layer_types")
    usual, own = config.size("sliding_window"), nested.size("swa_window_size") if nested.flag("use_swa") else None
    if (nested.flag("use_swa") and not own) or (config.flag("use_sliding_window") and not usual):
        loading.fails_to_start(Code.ENGINE_CONFIG, "finds a window switched on, but no size for it.")
    if len(kinds) != drafter.num_layers:
        raise loading.stop(Code.ENGINE_CONFIG, f"needs one of layer_types for each of {drafter.num_layers} layers.")
    stated = config.flag("is_causal") if isinstance(drafter.method, DFlash2) else None

    def pattern(is_sliding: bool) -> AttentionPattern:
        is_causal = bool(is_sliding and usual) if stated is None else stated
        return AttentionPattern((own or usual) if is_sliding else None, bidirectional=not is_causal)

    return tuple(pattern(kind == "sliding_attention") for kind in kinds)


def open_window_fields(drafter: Drafter, config: Json) -> Json:
    """The only spelling in which it lets a row of DFlash or DSpark see later rows within a window. vLLM and SGLang do
    not start on it."""
    window = next((each.window for each in drafter.attention.patterns if each.window and each.bidirectional), None)
    if not window:
        return {}
    return {"use_sliding_window": False, NESTED: config[NESTED] | {"use_swa": True, "swa_window_size": window}}


def _load(loading: Loading, drafter: Drafter, drafter_class: DrafterClass) -> Drafter:
    """fc is as wide as the file's, and the LM head is always the target's."""
    tensors = weights.renamed(loading.checkpoint.tensors, drafter_class)
    if "fc.weight" in tensors:
        drafter = drafter.with_options(num_aux_layers=max(1, tensors["fc.weight"].shape[-1] // drafter.hidden_size))
    drafter = replace(drafter, draft_vocab_size=drafter.vocab_size, target_hidden_size=drafter.hidden_size)
    dropped = (HEAD, TOKEN_MAP) if isinstance(drafter.method, DSpark) else (HEAD, TOKEN_MAP, EMBEDDING)
    kept = {name: tensor for name, tensor in tensors.items() if name not in dropped}
    return weights.load_weights(loading, drafter, kept, drafter_class)


def _share_embedding(loading: Loading, drafter: Drafter) -> Drafter:
    """Of DSpark's own embedding it keeps the mask token's row."""
    own, theirs = drafter.weights.get(EMBEDDING), loading.target.vocab_weight("embedding")
    token = drafter.options["mask_token_id"]
    drafter = weights.share_embedding(loading, drafter)
    if not (own and theirs) or not loading.verdict.runs or not 0 <= token < min(own.rows, theirs.rows):
        return drafter
    unmasked = with_row(own, token, from_array(theirs.read(token, token + 1)[0]))
    if loading.target.compare_vocab_weight(unmasked, "embedding", sample=False) == "different":
        loading.misread.append("embedding")
        loading.loses_acceptance(Code.TABLE_REPLACED, "keeps only the mask token's row of the drafter's embedding.")
    return drafter.with_weights({EMBEDDING: with_row(theirs, token, from_array(own.read(token, token + 1)[0]))})


def _check_serving(loading: Loading, config: Fields, drafter: Drafter) -> None:
    target = loading.target
    if target.context_length and drafter.context_length < target.context_length:
        sizes = {"expected": str(target.context_length), "found": str(drafter.context_length)}
        loading.warn(Code.CONTEXT, f"gives the drafter no context past {drafter.context_length} tokens.", **sizes)
        loading.longest_request = drafter.context_length
    dtypes = {NAMES[drafter.dtype], config.text("dtype") or config.text("torch_dtype")}
    if target.dtype and (others := dtypes - {target.dtype, None}):
        predicate = f"is not covered by eaglekit with a block drafter in {others.pop()} and a target in {target.dtype}."
        loading.is_not_covered(predicate, f"Convert it with --dtype {target.dtype}.")
    predicate = "needs the printed command, which switches off prefix reuse and bounds the drafter's memory."
    loading.warn(Code.ENGINE_CONFIG, predicate, fix=AS_PRINTED)
    check_pipeline(loading, takes_aux_layers=True)


def build_blocks(loading: Loading, drafter_class: DrafterClass) -> Drafter:
    config = _flat_config(loading, drafter_class)
    drafter = build_layers(loading, config, drafter_class)
    _check_method(loading, config, drafter.method)
    drafter = drafter.with_options(patterns=_patterns(loading, config, drafter))
    drafter = _load(loading, drafter, drafter_class)
    asked = stated_aux_layers(config, drafter_class.aux_layers)
    if not asked:
        predicate = f"finds no {next(iter(drafter_class.aux_layers))}, and drafts without any hidden state."
        loading.loses_acceptance(Code.ENGINE_TAPS, predicate)
        raise Stop
    drafter = capture(loading, drafter, filter(None, asked), reaches_last=True)  # only the outputs of layers
    drafter = weights.share_head(loading, _share_embedding(loading, drafter))
    _check_serving(loading, config, drafter)
    return drafter


def block_options(drafter: Drafter, k: int) -> Json:
    """For `speculative_config`."""
    if not isinstance(drafter.method, DSpark):
        return {"decoding_type": DFlash.title}
    options: Json = {"decoding_type": DSpark.title, "block_size": k}  # it refuses any other, also from the files
    if any(drafter.attention.windows):
        options["attention_backend"] = "VANILLA"  # its default on Blackwell has only causal windows
    return options


def most_requests(drafter: Drafter, deployment: Deployment) -> int:
    """It reserves the drafter's keys and values for the whole context of each request, and of one more."""
    context = min(drafter.context_length, deployment.target.context_length or drafter.context_length)
    each = 4 * drafter.num_layers * drafter.attention.kv_size * context  # two bytes for a key, and two for a value
    return max(1, min(_CONTEXT_BYTES // each - 1, _MOST_TOKENS // (deployment.k + 1)))
