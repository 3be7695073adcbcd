"""The layouts that can be read: how each is recognised, and where it differs from the common flat spelling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from eaglekit.drafters.layouts.gguf import flatten_gguf
from eaglekit.drafters.layouts.mistral import flatten_mistral
from eaglekit.drafters.layouts.muse import MUSE_THETA, MUSE_TYPE, MUSE_VOCAB_SIZE, flatten_muse
from eaglekit.drafters.layouts.unsupported import is_block_drafter, refuse_other_methods
from eaglekit.drafters.spec.stored import Conventions
from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.io.text import Json

OUR_KEY = "eaglekit"


def _flatten_speculators(checkpoint: Checkpoint) -> Checkpoint:
    top = checkpoint.config
    outer = {key: value for key, value in top.values.items() if value is not None and key != "model_type"}
    return replace(checkpoint, config=top.with_values({**outer, **top.section("transformer_layer_config").values}))


def _flatten_speculators_blocks(checkpoint: Checkpoint) -> Checkpoint:
    """Its one field for causality concerns only the sliding layers. The others are always bidirectional."""
    flat = _flatten_speculators(checkpoint)
    stated = flat.config.flag("sliding_window_non_causal")
    is_non_causal = flat.config.text("speculators_model_type") == "dflash2" if stated is None else stated
    kind = flat.config.text("speculators_model_type")
    changes: Json = {"dflash_config": {"causal": False if is_non_causal else None, "projector_type": kind}}
    return replace(flat, config=flat.config.with_values(changes))


def flatten_wrapper(checkpoint: Checkpoint) -> Checkpoint:
    top = checkpoint.config
    return replace(checkpoint, config=top.with_values(top.section("model").values))


def _flatten_text(checkpoint: Checkpoint) -> Checkpoint:
    top = checkpoint.config
    return replace(checkpoint, config=top.with_values(top.section("text_config").values))


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    title: str
    fits: Callable[[Checkpoint], object]
    flatten: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint
    conventions: Conventions = field(default_factory=Conventions)
    is_catch_all: bool = False  # it also fits the files of trainers that are not known
    is_for_blocks: bool = False  # a trainer that writes both kinds of drafter has a row for each
    # For options that some engines lack, how to train without them.
    training_options: Mapping[str, str] = field(default_factory=dict)


def _architectures(config: Fields) -> tuple[str, ...]:
    return config.texts("architectures")


def _is_modelopt(checkpoint: Checkpoint) -> bool:
    nested = checkpoint.config.section("eagle_config")
    marks = ("use_last_layernorm", "use_input_layernorm_in_first_layer", "next_layer_regular", "parallel_draft_step")
    return any(mark in nested for mark in marks) or any(name.startswith("eagle_module.") for name in checkpoint.tensors)


def _is_specforge(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    has_its_name = "LlamaForCausalLMEagle3" in _architectures(config)
    has_midlayer = any(name.startswith("midlayer.") for name in checkpoint.tensors)
    # SpecForge always uses them.
    uses_aux_layers = config.section("eagle_config").flag("use_aux_hidden_state") is not False
    was_written_for_engines = "num_aux_hidden_states" in config and "norm_before_residual" in config
    return has_its_name and has_midlayer and uses_aux_layers and not was_written_for_engines


def _is_angelslim(checkpoint: Checkpoint) -> bool:
    marked = any(key in checkpoint.config for key in ("target_model_type", "modal_type", "aux_hidden_states_layer_ids"))
    return marked and "Eagle3LlamaForCausalLM" in _architectures(checkpoint.config)


def _is_hass(checkpoint: Checkpoint) -> bool:
    return any(f"{norm}_layernorm.weight" in checkpoint.tensors for norm in ("embed", "hidden", "lm_head"))


def _is_modelopt_block(checkpoint: Checkpoint) -> bool:
    nested = checkpoint.config.section("dflash_config")
    return any(key in nested for key in ("use_swa", "use_confidence_head"))


def _named(test: Callable[[str], bool]) -> Callable[[Checkpoint], bool]:
    return lambda checkpoint: any(map(test, _architectures(checkpoint.config)))


_SPECFORGE = Conventions(nested_ids_first=True, norm_output_is_final_norm=True, applies_windows=False)

# In order of detection. The last fits everything.
LAYOUTS = (
    Layout("gguf", "GGUF", lambda checkpoint: checkpoint.container == "gguf", flatten=flatten_gguf),
    Layout(
        "mistral",
        "Mistral's own format",
        lambda checkpoint: checkpoint.is_mistrals,
        flatten=flatten_mistral,
        conventions=Conventions(method="mistral-eagle", interleaves_rotation=True),
    ),
    Layout(
        "specforge-checkpoint",
        "SpecForge training checkpoint",
        lambda checkpoint: checkpoint.container == "training state",
        conventions=_SPECFORGE,
    ),
    Layout(
        "speculators",
        "speculators",
        lambda checkpoint: checkpoint.config.text("speculators_model_type") in ("dflash", "dflash2", "dspark"),
        flatten=_flatten_speculators_blocks,
        conventions=Conventions(anchor_is_in_doubt=True, windows_start_at_anchor=True),
        training_options={"causality": "--sliding-window-non-causal", "sample_from_anchor": "--no-sample-from-anchor"},
        is_for_blocks=True,
    ),
    Layout(
        "speculators",
        "speculators",
        lambda checkpoint: "speculators_model_type" in checkpoint.config,
        flatten=_flatten_speculators,
        conventions=Conventions(fc_bias_field="fusion_bias", extra_norms=True, varies_norm_before_residual=True),
        training_options={
            "norm_before_residual": "--no-norm-before-residual",
            "norm_before_fc": "--no-norm-before-fc",
            "norm_output": "--no-norm-output",
            "attention": "--full-attention-indices for every layer",
            "qk_norm": "--draft-arch llama",
            "embedding": "--no-embed-requires-grad",
        },
    ),
    Layout(
        "vllm-wrapper",
        "vLLM's old EAGLE wrapper",
        lambda checkpoint: checkpoint.config.text("model_type") == "eagle" and "model" in checkpoint.config,
        flatten=flatten_wrapper,
        conventions=Conventions(fc_bias_field="eagle_fc_bias", skippable_norms=True),
    ),
    Layout(
        "llama4",
        "Llama 4 EAGLE",
        lambda checkpoint: (checkpoint.config.text("model_type") or "").startswith("llama4"),
        flatten=_flatten_text,
        conventions=Conventions(method="llama4-eagle", rope_theta=500000.0),
    ),
    Layout(
        "eaglekit",
        "eaglekit's output",
        lambda checkpoint: OUR_KEY in checkpoint.config,
        conventions=Conventions(may_repeat_input_ids=True),
    ),
    Layout(
        "torchspec",
        "TorchSpec",
        lambda checkpoint: checkpoint.config.text("model_type") == "dflash",
        conventions=Conventions(target_depth_field="target_num_hidden_layers"),
        is_for_blocks=True,
    ),
    Layout(
        "muse-glimmer",
        "Muse Glimmer's assistant",
        lambda checkpoint: checkpoint.config.text("model_type") == MUSE_TYPE,
        flatten=flatten_muse,
        conventions=Conventions(rope_theta=MUSE_THETA, vocab_size=MUSE_VOCAB_SIZE),
        is_for_blocks=True,
    ),
    Layout("modelopt", "ModelOpt export", _is_modelopt_block, is_for_blocks=True),
    Layout("specforge", "SpecForge export", _named(lambda name: name == "DSparkDraftModel"), is_for_blocks=True),
    Layout("deepspec", "DeepSpec", _named(lambda name: name == "Qwen3DSparkModel"), is_for_blocks=True),
    Layout("z-lab", "z-lab, which SpecForge and ModelOpt follow", is_block_drafter, is_for_blocks=True),
    Layout(
        "modelopt",
        "ModelOpt export",
        _is_modelopt,
        conventions=Conventions(nested_ids_first=True, later_input_norm="hidden_norm"),
    ),
    Layout(
        "nemo",
        "NeMo Automodel",
        _named(lambda name: name in ("LlamaEagleDraftModel", "LlamaEagle3DraftModel")),
        conventions=Conventions(
            fc_bias_field="fc_bias", extra_norms=True, feeds_back_final_norm=True, applies_windows=False
        ),
    ),
    Layout(
        "torchspec",
        "TorchSpec export",
        lambda checkpoint: "_torchspec_version" in checkpoint.config or "torchspec_version" in checkpoint.metadata,
        conventions=Conventions(
            nested_ids_first=True, applies_windows=False, default_theta_under=("linear", "dynamic")
        ),
    ),
    Layout(
        "deepspec",
        "DeepSpec",
        _named(lambda name: name == "Qwen3Eagle3Model"),
        conventions=Conventions(applies_windows=False),
    ),
    Layout("angelslim", "AngelSlim", _is_angelslim),
    Layout("specforge", "SpecForge export", _is_specforge, conventions=_SPECFORGE),
    Layout("hass", "HASS", _is_hass, conventions=Conventions(extra_norms=True)),
    Layout(
        "sglang",
        "SGLang",
        _named(lambda name: name.endswith(("Eagle", "Eagle3"))),
        conventions=Conventions(later_input_norm="hidden_norm"),
        is_catch_all=True,
    ),
    Layout("vllm", "vLLM", _named(lambda name: name.startswith("Eagle")), is_catch_all=True),
    Layout("original", "original EAGLE", lambda _: True, is_catch_all=True),
)


def choose_layout(checkpoint: Checkpoint, name: str | None) -> Layout:
    """The named layout, or the one that the content shows."""
    refuse_other_methods(checkpoint)
    is_block = is_block_drafter(checkpoint)
    detected = next(layout for layout in LAYOUTS if (is_block or not layout.is_for_blocks) and layout.fits(checkpoint))
    if name:
        named = [layout for layout in LAYOUTS if layout.name == name.lower()]
        if not named:
            known = ", ".join(dict.fromkeys(layout.name for layout in LAYOUTS))
            raise EaglekitError(Code.BAD_OPTION, f"There is no layout {name!r}.", f"Choose from: {known}.")
        chosen = max(named, key=lambda layout: layout.is_for_blocks == is_block)
        if (chosen.name == "gguf") != (checkpoint.container == "gguf"):
            raise EaglekitError(Code.BAD_OPTION, f"These files are not in the {name} layout.", "Leave out --from.")
        return chosen
    stated = checkpoint.config.flag("norm_output")
    if detected.name == "specforge" and not is_block and stated is not None:
        raise EaglekitError(
            Code.AMBIGUOUS_LAYOUT,
            f"Two layouts fit these files, and read norm_output: {str(stated).lower()} differently. SpecForge "
            f"{'applies' if stated else 'skips'} the final norm before the head, and feeds back the state before it. "
            f"The engines always apply it, and feed back the state {'after' if stated else 'before'} it.",
            "Pass --from specforge if SpecForge trained it, or --from vllm for the engines' meaning.",
        )
    return detected
