"""vLLM's facts. eaglekit/engines/releases/release.py says what each one means."""

import ast
from collections import defaultdict
from functools import lru_cache

from eaglekit.engines.releases.release import Fact
from tools.engine_facts.symbols import Class, Package, assigned, fields_read, functions, strings, yarn_fields

_MODELS = "vllm.model_executor.models"
_TARGET_VOCAB_WEIGHTS = (
    "_TEXT_GENERATION_MODELS",
    "_MULTIMODAL_MODELS",
    "_TRANSFORMERS_SUPPORTED_MODELS",
)


def _registered(package: Package, *tables: str) -> dict[str, tuple[str, str]]:
    """The module and class of each architecture."""
    entries = {}
    for table in assigned(package.tree(f"{_MODELS}.registry"), *tables):
        for architecture, (module, name) in ast.literal_eval(table).items():
            entries[architecture] = (module if module.startswith("vllm.") else f"{_MODELS}.{module}", name)
    return entries


def _is_capturable(package: Package, target: Class) -> bool:
    setter = package.method(target, "set_aux_hidden_state_layers")
    if not setter or not package.inherits(target, "SupportsEagle3"):
        return False
    if setter[0].name != "SupportsEagle3" or package.holds_unnamed_model(target):
        return True
    return any(package.inherits(each, "EagleModelMixin") for each in package.nesting(target))


def _shares_embedding(package: Package, target: Class) -> bool:
    """vLLM looks for it at `model.embed_tokens` or `model.embedding`. A multimodal target finds it in its own way."""
    _, *held = package.nesting(target)
    if package.holds_unnamed_model(target) or package.inherits(target, "SupportsMultiModal"):
        return True
    return any(package.sets(each, "self.embed_tokens", "self.embedding") for each in held)


def _is_headless(package: Package, target: Class) -> bool:
    """Some compute their logits from the embedding itself."""
    has_head = any(package.sets(each, "self.lm_head") for each in package.nesting(target))
    return not has_head and not package.holds_unnamed_model(target) and len(package.nesting(target)) > 1


def _captures_across_stages(package: Package, target: Class) -> bool:
    flags = (package.attribute(each, "supports_aux_hidden_states_over_pp") for each in package.nesting(target))
    return any(flag and ast.unparse(flag[1]) == "True" for flag in flags)


def _names(*nodes: ast.AST) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


@lru_cache(maxsize=1)
def _loader_builds_embedding(loader: ast.Module) -> bool:
    return "build_target_embed_for_drafter" in _names(loader)


def _keeps_embedding(package: Package, target: Class) -> bool:
    """The loader builds it for every family, or else the family's own class does."""
    if _loader_builds_embedding(package.tree("vllm.model_executor.model_loader.utils")):
        return _shares_embedding(package, target)
    classes = [ancestor.node for each in package.nesting(target) for ancestor in package.ancestors(each)]
    return "spec_decode_needs_target_embed" in _names(*classes)


def _target_facts(package: Package, target: Class) -> dict[str, bool]:
    return {
        Fact.TARGETS: True,
        Fact.WRAPPERS: package.holds_unnamed_model(target) and package.sets(target, "self.language_model"),
        Fact.CAPTURABLE: _is_capturable(package, target),
        Fact.SHARING: _shares_embedding(package, target),
        Fact.HEADLESS: _is_headless(package, target),
        Fact.PIPELINED: package.inherits(target, "SupportsPP"),
        Fact.EMBEDDING_ON_LAST_STAGE: _keeps_embedding(package, target),
        Fact.CAPTURED_ACROSS_STAGES: _captures_across_stages(package, target),
    }


def _strings_assigned(package: Package, module: str, *names: str) -> set[str]:
    return {text for value in assigned(package.tree(module), *names) for text in strings(value)}


def _runner_facts(package: Package) -> dict[str, set[str]]:
    older = package.tree("vllm.v1.worker.gpu_model_runner")
    newer = package.tree("vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils")
    proposers = [package.tree(f"vllm.v1.spec_decode.{name}") for name in ("eagle", "llm_base_proposer")]
    named_by_proposers = {text for proposer in proposers for text in strings(proposer)}
    return {
        Fact.OLDER_AUX_LAYER_FIELDS: fields_read(*functions(older, "_get_eagle3_aux_layers_from_config")),
        Fact.AUX_LAYER_FIELDS: fields_read(*functions(newer, "get_eagle3_aux_layers_from_config")),
        Fact.NEWER_RUNNER: _strings_assigned(package, "vllm.config.vllm", "DEFAULT_V2_MODEL_RUNNER_ARCHITECTURES"),
        Fact.OWN_IMAGE_TOKEN: {text for text in named_by_proposers if text.endswith("ForConditionalGeneration")},
    }


def _config_facts(package: Package) -> dict[str, set[str]]:
    translations = functions(package.tree("vllm.transformers_utils.configs.speculators.algos"), "update_eagle3")
    allowed = ("eagle3_target_supported", "aux_hidden_states_supported")
    return {
        Fact.CAPTURABLE_MODEL_TYPES: _strings_assigned(package, "vllm.config.speculative", *allowed),
        Fact.MODEL_TYPES: package.model_types("vllm.transformers_utils.configs")
        | _registered_model_types(package.tree("vllm.transformers_utils.config")),
        Fact.SPECULATORS_FIELDS: fields_read(*translations),
        Fact.YARN_FIELDS: yarn_fields(package.tree("vllm.model_executor.layers.rotary_embedding")),
    }


def _registered_model_types(module: ast.AST) -> set[str]:
    calls = [value for value in assigned(module, "_CONFIG_REGISTRY") if isinstance(value, ast.Call)]
    return {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}


def facts(package: Package) -> dict[str, set[str]]:
    found = defaultdict(set, _runner_facts(package) | _config_facts(package))
    for architecture, (module, _) in _registered(package, "_SPECULATIVE_DECODING_MODELS").items():
        label = module.removeprefix(f"{_MODELS}.").removeprefix("vllm.")
        found[f"{Fact.DRAFTERS}.{label}"].add(architecture)
        if "eagle" in label:
            found[f"{Fact.FIELDS}.{label}"] = fields_read(package.tree(module))
    for architecture, (module, name) in _registered(package, *_TARGET_VOCAB_WEIGHTS).items():
        if target := package.find(module, name):
            for fact, holds in _target_facts(package, target).items():
                if holds:
                    found[fact].add(architecture)
    return found
