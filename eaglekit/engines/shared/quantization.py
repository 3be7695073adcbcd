"""Which draft modules an engine quantizes, by each method's own matching rule, and how to exempt them."""

import copy
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target
from eaglekit.engines.loading import Loading
from eaglekit.engines.releases.release import DrafterClass, Quantizable
from eaglekit.engines.shared.weights import noise
from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import Quantization
from eaglekit.io.quantization.folding import has_rare_parts
from eaglekit.io.tensors import Tensor

LISTING_METHODS = ("compressed-tensors", "fp8", "awq", "gptq", "modelopt")  # those that have an ignore list
_LATER_SHARD = re.compile(r"\.(k|v|up)_proj\.")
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


def _layer_modules(layer: int, prefix: str, naming: Quantizable) -> list[Module]:
    modules = []
    for fused, shards in _FUSED.items():
        parent, leaf = fused.split(".")
        runtime_parent = naming.mlp if parent == "mlp" else parent
        home = prefix if leaf in naming.bare else f"{prefix}.{runtime_parent}"
        weight = f"layers.{layer}.{parent}.{shards[0]}.weight"
        name, *names = (f"{home}.{each}".removeprefix(".") for each in (leaf, *shards))
        modules.append(Module(name, weight, tuple(names)))
    return modules + [Module(f"{prefix}.{name}", f"layers.{layer}.{name}.weight") for name in naming.in_layers]


def runtime_modules(drafter_class: DrafterClass | None, drafter: Drafter, target: Target) -> list[Module]:
    """Those that the class would quantize if its config told it to."""
    naming = drafter_class.quantizable if drafter_class else None
    if naming is None:
        return []
    modules = []
    for layer in range(drafter.num_layers if naming.has_layers else 0):
        prefix = naming.layer_prefix.format(layer=layer, after_target=target.num_layers + layer)
        modules += _layer_modules(layer, prefix, naming)
    return modules + [Module(name, weight) for name, weight in naming.others.items()]


def modelopt_entries(quantization: Quantization) -> tuple[str, ...]:
    side = Fields(quantization.modelopt or {}, "hf_quant_config.json").section("quantization")
    fields = quantization.fields
    return (*side.texts("exclude_modules"), *fields.texts("ignore"), *fields.texts("exclude_modules"))


def gptq_excludes(fields: Fields, name: str) -> bool:
    """The first pattern that matches decides."""
    matching = (each for each in fields.section("dynamic").values if re.match(re.sub(r"^[-+]:", "", each), name))
    return next(matching, "").startswith("-:")


def gptq_allow_list(fields: Fields) -> list[str]:
    listed = fields.values.get("modules_in_block_to_quantize") or []
    return [str(item) for entry in listed for item in (entry if isinstance(entry, list) else [entry])]


def _gptq_quantizes(fields: Fields, name: str, stored: Sequence[str] | None) -> bool:
    if gptq_excludes(fields, name):
        return False
    allowed = gptq_allow_list(fields) or stored
    return allowed is None or any(entry in name for entry in allowed)


def is_named(name: str, entry: str) -> bool:
    """compressed-tensors' rule. Importing that package would load torch and transformers."""
    return bool(re.match(entry.removeprefix("re:"), name)) if entry.startswith("re:") else entry == name


def refuse_slow_patterns(quantization: Quantization, modules: Iterable[Module]) -> None:
    quantization.refuse_slow_patterns(name for module in modules for name in module.names)


def quantizes(quantization: Quantization, name: str, stored: Sequence[str] | None = None) -> bool:
    """`stored` names the modules that the files hold quantized: vLLM infers GPTQ's allow-list from them."""
    fields, is_output = quantization.fields, name == "lm_head" or name.endswith(".markov_w2")  # which is no `Linear`
    match quantization.method:
        case "compressed-tensors":
            groups = fields.section("config_groups")
            targets = [target for group in groups.values for target in groups.section(group).texts("targets")]
            chosen = ("Linear" in targets and not is_output) or any(is_named(name, item) for item in targets)
            return chosen and not any(is_named(name, entry) for entry in fields.texts("ignore"))
        case "gptq":
            return (not is_output or bool(fields.flag("lm_head"))) and _gptq_quantizes(fields, name, stored)
        case "fp8" | "awq" if is_output:
            return False
        case "fp8":
            return name not in (fields.texts("ignored_layers") or fields.texts("modules_to_not_convert"))
        case "awq":
            return not any(entry in name for entry in fields.texts("modules_to_not_convert"))
        case "modelopt":
            return not any(entry in name or fnmatchcase(name, entry) for entry in modelopt_entries(quantization))
    return False  # other methods, such as gpt-oss's mxfp4, leave dense layers alone or quantize them as they load


@contextmanager
def explained_patterns(quantization: Quantization) -> Iterator[None]:
    try:
        yield
    except (re.error, OverflowError, RecursionError) as error:
        message = f"In {quantization.file}, quantization_config has a bad regular expression: {error}."
        raise EaglekitError(Code.BAD_FILE, message, "Correct that entry.") from error


def _module_quantized(quantization: Quantization, module: Module, stored: Sequence[str] | None) -> bool:
    """Whether a fused module is matched by its own name or by its shards' varies, so both must exempt it."""
    with explained_patterns(quantization):
        return any(quantizes(quantization, name, stored) for name in module.names)


def is_packed(quantization: Quantization) -> bool:
    """A packed format has no `weight` parameter to load a plain one into."""
    return quantization.method in ("gptq", "awq") or "pack" in (quantization.fields.text("format") or "")


def quantized_modules(drafter: Drafter) -> list[str]:
    """By their weights. A fused module goes by its first."""
    return [name for name, tensor in drafter.weights.items() if tensor.parts and not _LATER_SHARD.search(name)]


def has_quantized_qkv(drafter: Drafter) -> bool:
    return any(name.endswith(".q_proj.weight") for name in quantized_modules(drafter))


def _loads_in_silence(drafter_class: DrafterClass, name: str, tensor: Tensor) -> bool:
    """Into a plain module: it skips the scales, and takes `weight` for floats if the shape fits."""
    others = (name.removesuffix("weight") + part for part in tensor.parts if part != "weight")
    return tensor.parts.get("weight", tensor).shape == tensor.shape and all(
        drafter_class.ignores(each) for each in others
    )


def _loses_one_scale(drafter: Drafter, names: Sequence[str]) -> bool:
    """A block drafter normalises fc's output, which undoes that unless it overflows."""
    if list(names) != ["fc.weight"] or not drafter.method.drafts_in_one_pass:
        return False
    parts = drafter.weights["fc.weight"].parts
    return "weight" in parts and all(math.prod(part.shape) == 1 for name, part in parts.items() if name != "weight")


def _with_unread(
    loading: Loading, drafter: Drafter, drafter_class: DrafterClass, names: Sequence[str], owner: str
) -> Drafter:
    """These weights are quantized in the files, and the engine does not build them so."""
    if not names:
        return drafter
    predicate = f"does not build {listing(names)} in the quantized form that the files hold"
    fix = f"Convert with --engine {loading.release.name}, which lists or dequantizes them."
    if not all(_loads_in_silence(drafter_class, name, drafter.weights[name]) for name in names):
        loading.fails_to_start(Code.QUANTIZATION_SCOPE, f"{predicate}; it follows the {owner}'s config.", fix=fix)
    elif _loses_one_scale(drafter, names):
        loading.is_not_covered(f"{predicate}, and drops its one scale.", fix, Code.QUANTIZATION_SCOPE)
    else:
        loading.loses_acceptance(Code.QUANTIZATION_SCOPE, f"{predicate}, and skips what it cannot place.", fix=fix)
    unread = {name: drafter.weights[name] for name in names}
    return drafter.with_weights({name: each.parts.get("weight") or noise(each.shape) for name, each in unread.items()})


def _report_mangled(
    loading: Loading, mangled: Sequence[Module], quantization: Quantization, drafter_class: DrafterClass, owner: str
) -> None:
    names = listing(dict.fromkeys(module.name for module in mangled))
    predicate = f"applies the {owner}'s {quantization.method} quantization to the drafter's plain {names}."
    details = {"expected": "these modules on the ignore list", "found": "not ignored"}
    if is_packed(quantization) and not all(drafter_class.ignores(module.weight) for module in mangled):
        loading.fails_to_start(Code.QUANTIZATION_SCOPE, predicate, **details)
    else:  # it takes the floats for integers, or skips them
        loading.loses_acceptance(Code.QUANTIZATION_SCOPE, predicate, **details)


def _note_unknown_scope(loading: Loading, drafter: Drafter) -> None:
    if drafter.quantization:
        subject = f"a {drafter.method.title} drafter that is quantized as {drafter.quantization.method}"
        loading.is_not_covered(f"is not covered by eaglekit with {subject}.")


def as_quantized(
    loading: Loading,
    config: Fields,
    drafter: Drafter,
    drafter_class: DrafterClass,
    *,
    inferred: Sequence[str] | None = None,
) -> Drafter:
    """Compare what the engine quantizes with what the files hold. A weight that it misreads becomes noise, or its bare
    codes. `inferred` is the allow-list that it draws from the drafter's files."""
    naming, own = drafter_class.quantizable, drafter.quantization
    if not naming or not drafter_class.is_quantization_known or any(map(config.flag, naming.unless)):
        _note_unknown_scope(loading, drafter)
        return drafter
    quantization, stored = (own, inferred) if naming.owner == "drafter" else (loading.target.quantization, None)
    modules, built = runtime_modules(drafter_class, drafter, loading.target), {}
    if quantization:
        refuse_slow_patterns(quantization, modules)
        built = {module.weight: module for module in modules if _module_quantized(quantization, module, stored)}
    mangled = [module for name, module in built.items() if name in drafter.weights and not drafter.weights[name].parts]
    if quantization and mangled:
        _report_mangled(loading, mangled, quantization, drafter_class, naming.owner)
    is_own = own and quantization and quantization.config == own.config
    readable = {
        name for name in built if is_own and name in drafter.weights and not has_rare_parts(drafter.weights[name])
    }
    unread = [name for name in quantized_modules(drafter) if name not in readable]
    drafter = _with_unread(loading, drafter, drafter_class, unread, naming.owner)
    return drafter.with_weights({module.weight: noise(drafter.weights[module.weight].shape) for module in mangled})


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
        case "quark":
            extend(config, "exclude")
        case "gptq":  # the first match wins, so these go first
            config["dynamic"] = {f"-:{re.escape(name)}$": {} for name in names} | dict(config.get("dynamic") or {})
        case "modelopt":
            if modelopt:
                extend(modelopt.setdefault("quantization", {}), "exclude_modules")
            for key in ("ignore", "exclude_modules") if config else ():  # vLLM 0.11 reads the second
                extend(config, key, modelopt_entries(quantization))
    return replace(quantization, config=config, modelopt=modelopt)
