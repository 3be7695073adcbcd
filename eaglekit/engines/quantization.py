"""Which draft modules an engine quantizes, by each method's own matching rule, and how to exempt them."""

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from eaglekit.drafter import Drafter
from eaglekit.engines.reading import Log
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import Quantization
from eaglekit.findings import Code, EaglekitError, listing

METHODS = ("compressed-tensors", "fp8", "awq", "gptq", "modelopt")
_FUSED = {
    "self_attn.qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "self_attn.o_proj": ("o_proj",),
    "mlp.gate_up_proj": ("gate_proj", "up_proj"),
    "mlp.down_proj": ("down_proj",),
}


@dataclass(frozen=True, slots=True)
class Module:
    """A linear module under its name at run time. `weight` is the canonical name of its first tensor."""

    name: str
    weight: str
    shards: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.name, *self.shards)))


def layer_modules(layer: int, prefix: str, *, bare: Sequence[str] = (), mlp: str = "mlp") -> list[Module]:
    """One layer's modules under `prefix`. Those in `bare` are named without their parent."""
    modules = []
    for fused, shards in _FUSED.items():
        parent, leaf = fused.split(".")
        home = prefix if leaf in bare else f"{prefix}.{mlp if parent == 'mlp' else parent}"
        weight = f"layers.{layer}.{parent}.{shards[0]}.weight"
        modules.append(Module(f"{home}.{leaf}", weight, tuple(f"{home}.{shard}" for shard in shards)))
    return modules


def _modelopt_entries(quantization: Quantization) -> tuple[str, ...]:
    side = Fields(quantization.modelopt or {}, "hf_quant_config.json").section("quantization")
    fields = quantization.fields
    return (*side.texts("exclude_modules"), *fields.texts("ignore"), *fields.texts("exclude_modules"))


def _gptq_quantizes(fields: Fields, name: str, stored: Sequence[str] | None) -> bool:
    for pattern in fields.section("dynamic").values:
        if re.match(re.sub(r"^[-+]:", "", pattern), name):
            if pattern.startswith("-:"):
                return False
            break
    listed = fields.values.get("modules_in_block_to_quantize") or []
    allowed = [str(item) for entry in listed for item in (entry if isinstance(entry, list) else [entry])] or stored
    return allowed is None or any(entry in name for entry in allowed)


def _is_named(name: str, entry: str) -> bool:
    """compressed-tensors' rule. Importing that package would load torch and transformers."""
    return bool(re.match(entry.removeprefix("re:"), name)) if entry.startswith("re:") else entry == name


def refuse_slow_patterns(quantization: Quantization, modules: Iterable[Module]) -> None:
    quantization.refuse_slow_patterns(name for module in modules for name in module.names)


def quantizes(quantization: Quantization, name: str, stored: Sequence[str] | None = None) -> bool:
    """`stored` names the modules that the files hold quantized: vLLM infers GPTQ's allow-list from them."""
    fields = quantization.fields
    match quantization.method:
        case "compressed-tensors":
            groups = fields.section("config_groups")
            targets = [target for group in groups.values for target in groups.section(group).texts("targets")]
            chosen = ("Linear" in targets and name != "lm_head") or any(_is_named(name, item) for item in targets)
            return chosen and not any(_is_named(name, entry) for entry in fields.texts("ignore"))
        case "gptq":
            return (name != "lm_head" or bool(fields.flag("lm_head"))) and _gptq_quantizes(fields, name, stored)
        case _ if name == "lm_head":
            return False
        case "fp8":
            return name not in (fields.texts("ignored_layers") or fields.texts("modules_to_not_convert"))
        case "awq":
            return not any(entry in name for entry in fields.texts("modules_to_not_convert"))
        case "modelopt":
            return not any(entry in name or fnmatchcase(name, entry) for entry in _modelopt_entries(quantization))
    return False  # other methods, such as gpt-oss's mxfp4, leave dense layers alone or quantize them as they load


def _module_quantized(quantization: Quantization, module: Module, stored: Sequence[str] | None) -> bool:
    """Whether a fused module is matched by its own name or by its shards' varies, so both must exempt it."""
    try:
        return any(quantizes(quantization, name, stored) for name in module.names)
    except (re.error, OverflowError, RecursionError) as error:
        message = f"In {quantization.file}, quantization_config has a bad regular expression: {error}."
        raise EaglekitError(Code.BAD_FILE, message, "Correct that entry.") from error


def check_scope(
    log: Log,
    drafter: Drafter,
    modules: Sequence[Module],
    quantization: Quantization | None,
    owner: str,
    stored: Sequence[str] | None = None,
) -> list[Module]:
    """Compare what the engine quantizes with what the files hold. Gives the plain modules that it would mangle."""
    if quantization:
        refuse_slow_patterns(quantization, modules)
    built = {m.weight: m for m in modules if quantization and _module_quantized(quantization, m, stored)}
    held = [name for name, tensor in drafter.weights.items() if tensor.parts]
    same_method = quantization and drafter.quantization and quantization.config == drafter.quantization.config
    firsts = [name for name in held if not re.search(r"\.(k|v|up)_proj\.", name)]
    if unread := [name for name in firsts if name not in built or not same_method]:
        log.refuse(
            Code.QUANTIZATION_SCOPE,
            f"does not build {listing(unread)} in the quantized form that the files hold; it follows {owner} config.",
            fix=f"Convert with --engine {log.profile.name}, which lists or dequantizes them.",
        )
    mangled = [module for weight, module in built.items() if weight in drafter.weights and weight not in held]
    if mangled and quantization:
        # Packed formats have no `weight` parameter to load into; the others take the floats for integers.
        packed = quantization.method in ("gptq", "awq") or "pack" in (quantization.fields.text("format") or "")
        (log.refuse if packed else log.lose)(
            Code.QUANTIZATION_SCOPE,
            f"applies {owner} {quantization.method} quantization to the drafter's plain "
            f"{listing(module.name for module in mangled)}.",
            expected="these modules on the ignore list",
            found="not ignored",
        )
    return mangled


def plain_modules(drafter: Drafter, modules: Iterable[Module]) -> list[Module]:
    return [module for module in modules if not (tensor := drafter.weights.get(module.weight)) or not tensor.parts]


def with_ignored(quantization: Quantization, modules: Iterable[Module]) -> Quantization:
    """Add exact names, fused and by shard, after the existing entries. Unlike a pattern, they cannot overreach."""
    config, modelopt = copy.deepcopy(quantization.config), copy.deepcopy(quantization.modelopt)
    names = list(dict.fromkeys(name for module in modules for name in module.names))

    def extend(home: dict[str, object], key: str, existing: Iterable[str] = ()) -> None:
        home[key] = list(dict.fromkeys((*Fields(home).texts(key), *existing, *names)))

    match quantization.method:
        case "compressed-tensors":
            extend(config, "ignore")
        case "fp8":  # `ignored_layers` hides the other field from vLLM
            extend(config, "ignored_layers", quantization.fields.texts("modules_to_not_convert"))
        case "awq":
            extend(config, "modules_to_not_convert")
        case "gptq":  # the first match wins, so these go first
            config["dynamic"] = {f"-:{re.escape(name)}$": {} for name in names} | dict(config.get("dynamic") or {})
        case "modelopt":
            if modelopt:
                extend(modelopt.setdefault("quantization", {}), "exclude_modules")
            for key in ("ignore", "exclude_modules") if config else ():  # vLLM 0.11 reads the second
                extend(config, key, _modelopt_entries(quantization))
    return replace(quantization, config=config, modelopt=modelopt)
