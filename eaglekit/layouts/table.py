"""The layouts that can be read: how each is recognised, and where it differs from the common flat spelling."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.findings import Code, EaglekitError
from eaglekit.layouts.gguf import flatten_gguf
from eaglekit.layouts.unsupported import refuse_other_methods
from eaglekit.spec.stored import Conventions

OUR_KEY = "eaglekit"


def _flatten_speculators(checkpoint: Checkpoint) -> Checkpoint:
    top = checkpoint.config
    outer = {key: value for key, value in top.values.items() if value is not None and key != "model_type"}
    return replace(checkpoint, config=top.with_values({**outer, **top.section("transformer_layer_config").values}))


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
    is_tapped = config.section("eagle_config").flag("use_aux_hidden_state") is not False  # SpecForge always taps
    was_written_for_engines = "num_aux_hidden_states" in config and "norm_before_residual" in config
    return has_its_name and has_midlayer and is_tapped and not was_written_for_engines


def _is_angelslim(checkpoint: Checkpoint) -> bool:
    marked = any(key in checkpoint.config for key in ("target_model_type", "modal_type", "aux_hidden_states_layer_ids"))
    return marked and "Eagle3LlamaForCausalLM" in _architectures(checkpoint.config)


def _is_hass(checkpoint: Checkpoint) -> bool:
    return any(f"{norm}_layernorm.weight" in checkpoint.tensors for norm in ("embed", "hidden", "lm_head"))


def _named(test: Callable[[str], bool]) -> Callable[[Checkpoint], bool]:
    return lambda checkpoint: any(map(test, _architectures(checkpoint.config)))


_SPECFORGE = Conventions(nested_taps_first=True, norm_output_is_final_norm=True, applies_windows=False)

# In order of detection. The last fits everything.
LAYOUTS = (
    Layout("gguf", "GGUF", lambda checkpoint: checkpoint.container == "gguf", flatten=flatten_gguf),
    Layout(
        "specforge-checkpoint",
        "SpecForge training checkpoint",
        lambda checkpoint: checkpoint.container == "training state",
        conventions=_SPECFORGE,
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
        conventions=Conventions(may_repeat_boundaries=True),
    ),
    Layout(
        "modelopt",
        "ModelOpt export",
        _is_modelopt,
        conventions=Conventions(nested_taps_first=True, later_input_norm="hidden_norm"),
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
            nested_taps_first=True, applies_windows=False, default_theta_under=("linear", "dynamic")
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
    detected = next(layout for layout in LAYOUTS if layout.fits(checkpoint))
    if name:
        chosen = next((layout for layout in LAYOUTS if layout.name == name.lower()), None)
        if not chosen:
            known = ", ".join(layout.name for layout in LAYOUTS)
            raise EaglekitError(Code.BAD_OPTION, f"There is no layout {name!r}.", f"Choose from: {known}.")
        if (chosen.name == "gguf") != (checkpoint.container == "gguf"):
            raise EaglekitError(Code.BAD_OPTION, f"These files are not in the {name} layout.", "Leave out --from.")
        return chosen
    stated = checkpoint.config.flag("norm_output")
    if detected.name == "specforge" and stated is not None:
        raise EaglekitError(
            Code.AMBIGUOUS_LAYOUT,
            f"Two layouts fit these files, and read norm_output: {str(stated).lower()} differently. SpecForge "
            f"{'applies' if stated else 'skips'} the final norm before the head, and feeds back the state before it. "
            f"The engines always apply it, and feed back the state {'after' if stated else 'before'} it.",
            "Pass --from specforge if SpecForge trained it, or --from vllm for the engines' meaning.",
        )
    return detected
