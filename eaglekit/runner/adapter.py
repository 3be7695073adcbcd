"""A PEFT adapter on a target's model. It is never merged, since the weights under it may still be packed."""

from pathlib import Path
from typing import Any

from eaglekit.files.patterns import refuse_slow_patterns
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.runner.failures import explained
from eaglekit.spec.target import Target


def _patterns(config: Any) -> list[str]:
    """The regular expressions that peft will match against the names of the modules."""
    single = [getattr(config, name, None) for name in ("target_modules", "exclude_modules", "layers_pattern")]
    by_module = [key for name in ("rank_pattern", "alpha_pattern") for key in getattr(config, name, None) or ()]
    return [pattern for pattern in (*single, *by_module) if isinstance(pattern, str)]


def apply_adapter(model: Any, target: Target, folder: Path) -> None:
    import peft

    with explained(f"peft cannot apply the adapter {target.name}", "Check that it belongs to its base model."):
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            message = f"{target.name} is an adapter that acts on the prompt, not on the weights alone."
            raise EaglekitError(Code.UNSUPPORTED, message, "Give a LoRA adapter, or a merged model.")
        refuse_slow_patterns(_patterns(config), [name for name, _ in model.named_modules()], target.name)
        if hasattr(config, "megatron_config"):
            config.megatron_config = None  # with it, peft imports whatever module the config names
        config.inference_mode = True
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        weights = peft.load_peft_weights(str(folder), device="cpu")
        loaded = peft.set_peft_model_state_dict(model, _unprefixed(weights), low_cpu_mem_usage=True)
    unfilled = [name for name, weight in model.named_parameters() if weight.is_meta]
    if misfit := listing([*loaded.unexpected_keys, *unfilled]):
        message = f"The tensors of the adapter {target.name} do not fit its config or its base model: {misfit}."
        raise EaglekitError(Code.BAD_FILE, message, "Check base_model_name_or_path in its adapter_config.json.")
    model.eval().requires_grad_(False)


def _unprefixed(weights: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("base_model.model."): weight for name, weight in weights.items()}
