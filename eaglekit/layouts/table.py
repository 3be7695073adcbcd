"""The layouts that can be read: how each is recognised, and where it differs from the common flat spelling."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.fields import Fields
from eaglekit.findings import Code, EaglekitError
from eaglekit.layouts.gguf import flatten_gguf
from eaglekit.layouts.names import without_prefixes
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
    Layout("eaglekit", "eaglekit's output", lambda checkpoint: OUR_KEY in checkpoint.config),
    Layout(
        "modelopt",
        "ModelOpt export",
        _is_modelopt,
        conventions=Conventions(nested_taps_first=True, later_input_norm="hidden_norm"),
    ),
    Layout("angelslim", "AngelSlim", _is_angelslim),
    Layout("specforge", "SpecForge export", _is_specforge, conventions=_SPECFORGE),
    Layout("hass", "HASS", _is_hass, conventions=Conventions(extra_norms=True)),
    Layout(
        "sglang",
        "SGLang",
        _named(lambda name: name.endswith(("Eagle", "Eagle3"))),
        conventions=Conventions(later_input_norm="hidden_norm"),
    ),
    Layout("vllm", "vLLM", _named(lambda name: name.startswith("Eagle"))),
    Layout("original", "original EAGLE", lambda _: True),
)


def _refuse_other_methods(checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    labels = " ".join(
        (
            *_architectures(config),
            config.text("model_type") or "",
            config.text("speculators_model_type") or "",
            str(checkpoint.metadata.get("strategy", "")),
            str(checkpoint.metadata.get("general.architecture", "")),
        )
    ).lower()
    names = " ".join(map(without_prefixes, checkpoint.tensors))
    steps = config.section("eagle_config").integer("parallel_draft_step") or 1
    marks = {
        "DFlash": "dflash" in labels or "dflash_config" in config,
        "DSpark": "dspark" in labels,
        "Medusa": "medusa" in labels or "medusa_num_heads" in config or "medusa_head" in names,
        "parallel drafting (P-EAGLE)": "mask_hidden" in names or "peagle" in labels or steps > 1,
        "MTP (multi-token prediction)": "mtp" in labels or any(mark in names for mark in ("eh_proj", "mtp.", "hnorm")),
        "DeepSeek MLA (latent attention)": config.values.get("kv_lora_rank") or "kv_a_proj" in names,
        "mixture-of-experts": ".experts." in names,
    }
    if method := next((method for method, marked in marks.items() if marked), None):
        raise EaglekitError(
            Code.UNSUPPORTED,
            f"This is a {method} checkpoint, which eaglekit does not support.",
            "Give an EAGLE-1, EAGLE-2 or EAGLE-3 drafter with dense layers and ordinary attention.",
        )


def choose_layout(checkpoint: Checkpoint, name: str | None) -> Layout:
    """The named layout, or the one that the content shows."""
    _refuse_other_methods(checkpoint)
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
