"""SpecForge's training checkpoints. What the run recorded is what was trained, whatever a config says."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts.describe import describe
from eaglekit.drafters.layouts.unsupported import SUPPORTED, refuse_other_methods
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_DEFAULT, Stored
from eaglekit.drafters.spec.target import Target, VocabWeight, open_target
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD
from eaglekit.findings import Code, EaglekitError, Finding, naming
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import STATE_FILE, Checkpoint
from eaglekit.io.formats.specforge import EMBEDDING_HASH, Input, Record, read_record
from eaglekit.io.tensors import Tensor, with_rows
from eaglekit.io.text import read_object
from eaglekit.nn.patterns import read_windows, shown_causality, with_causality
from eaglekit.nn.rope import Rope, same_rotation
from eaglekit.options import Overrides

_FROM_CODE = "SpecForge's code, which has no such option"
_GIVE_IT = "Give the drafter's config with --draft-config FILE."
_GIVE_ORIGINAL = "If training used another config, give that with --draft-config FILE."
_STRATEGIES = ("eagle3", "dflash", "dspark")
# A run without a config takes these from its target's. It cannot do so for DSpark.
_OWN_FIELDS = {
    "eagle3": {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"},
    "dflash": {"architectures": ["DFlashDraftModel"], "model_type": "qwen3"},
}
_COPIED_FIELDS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "hidden_act"),
    *("rms_norm_eps", "max_position_embeddings", "rope_theta", "rope_scaling", "rope_parameters"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
# For the embedding and the head: our name, the field that names the target's tensor, and that field's default.
_VOCAB_KEYS: dict[VocabWeight, tuple[str, str, str]] = {
    "embedding": (EMBEDDING, "embedding_key", "model.embed_tokens.weight"),
    "head": (HEAD, "lm_head_key", "lm_head.weight"),
}


@dataclass(frozen=True, slots=True)
class Run:
    record: Record
    strategy: str
    config: Fields  # the one that it trained with, as far as that is known
    config_title: str = "config"  # for the source of each value
    given: Fields | None = None  # by the user, or beside the weights
    doubt: str | None = None  # why `config` may not be the one

    @property
    def is_generated(self) -> bool:
        return not (self.given or self.record.draft_config)


def _find_config(checkpoint: Checkpoint, recorded: Input) -> Path | None:
    """Where the run read it, or in the checkpoint's folder or the run's, under the same name."""
    places = [checkpoint.config_file, recorded.config]
    if recorded.config and checkpoint.source and not checkpoint.source.revision:
        folder = Path(checkpoint.source.name).resolve()
        places += [each / recorded.config.name for each in (folder, folder.parent)]
    return next((path for path in places if recorded.has_config_at(path)), None)


def _target_as_trained(record: Record, target: Target | None) -> Target:
    """Without the overrides that it is served with."""
    if target and not record.local_target:
        return open_target(target.pinned_name) if target.source and not target.bare else target
    if not record.target_name:
        named = f", {record.target.short_name}," if record.target else ""
        message = f"SpecForge made this run's config from that of its target{named} which is not at hand."
        raise EaglekitError(Code.BAD_FILE, message, "Pass --target, or the config with --draft-config FILE.")
    with naming("The target that its config was made from"):
        return open_target(record.target_name)


def _generated_config(record: Record, strategy: str, target: Target) -> Fields:
    copied = {key: target.text.values[key] for key in _COPIED_FIELDS if target.text.values.get(key) is not None}
    sizes = {"vocab_size": target.text.size("padded_vocab_size") or target.vocab_size}
    if strategy == "dflash":
        sizes["num_target_layers"] = target.num_layers
    return Fields(copied | sizes | _OWN_FIELDS[strategy], f"the config that SpecForge makes from {target.name}")


def open_run(checkpoint: Checkpoint, target: Target | None) -> Run | None:
    """None for other files, and for a training state that records nothing."""
    if checkpoint.container != "training state":
        return None
    refuse_other_methods(checkpoint)
    record = read_record(checkpoint.metadata, f"{checkpoint.name}/{checkpoint.files[0]}")
    strategy, recorded = record.state.text("strategy"), record.draft_config
    given = checkpoint.config if checkpoint.config_file else None
    if given and not strategy:
        return None
    if strategy and strategy not in _STRATEGIES:
        raise EaglekitError(Code.UNSUPPORTED, f"eaglekit does not know SpecForge's {strategy!r:.40}.", SUPPORTED)
    if strategy and recorded and (path := _find_config(checkpoint, recorded)):
        title = "config" if path == checkpoint.config_file else path.name
        return Run(record, strategy, Fields(read_object(path), str(path)), title, given)
    if strategy and given:
        doubt = None
        if recorded and recorded.sha256:
            doubt = f"The config is not the file that the run read, {recorded.short_name}, which is not at hand."
        return Run(record, strategy, given, given=given, doubt=doubt)
    if recorded:
        message = f"{checkpoint.name} has no config.json, and {recorded.name:.300}, which the run read, is not at hand."
        raise EaglekitError(Code.BAD_FILE, message, _GIVE_IT)
    if strategy not in _OWN_FIELDS or not record.provenance.values:
        raise EaglekitError(Code.BAD_FILE, f"{checkpoint.name} has no config.json.", _GIVE_IT)
    config = _generated_config(record, strategy, _target_as_trained(record, target))
    doubt = (
        "The run names no config, so it is made from the target's, as SpecForge makes it. "
        "A run that started from another drafter's folder used the config there instead, and does not record that."
    )
    return Run(record, strategy, config, "the target's config", doubt=doubt)


def _recorded_options(run: Run) -> Iterator[tuple[str, Any, str]]:
    """Each with its source. SpecForge counts the outputs of layers, and SGLang gathers them in ascending order."""
    state, provenance = run.record.state, run.record.provenance
    for home, key in ((provenance, "capture_layers"), (state, f"{run.strategy}_target_layer_ids")):
        if ids := home.integers(key):
            yield "aux_layers", tuple(sorted(each + 1 for each in ids)), f"{STATE_FILE} field {home.prefix}{key}"
    key = f"{run.strategy}_mask_token_id"
    if run.strategy != "eagle3" and (token := state.integer(key)) is not None:
        yield "mask_token_id", token, f"{STATE_FILE} field {key}"
    key = f"{run.strategy}_block_size"
    if run.strategy != "eagle3" and (size := state.size(key, limits.LAYERS)):
        yield "block_size", size, f"{STATE_FILE} field {key}"


def _trained_rope(drafter: Drafter, run: Run) -> Rope:
    """It turns whole heads, by the positions of text. Its EAGLE-3 has a YaRN of its own, with fewer options."""
    rope = drafter.attention.rope
    if rope.partial != 1 or run.is_generated:
        rope = Rope(rope.theta, rope.scaling)
    if rope.scaling and run.strategy == "eagle3":
        unread = ("truncate", "attention_factor")
        rope = replace(rope, scaling={key: value for key, value in rope.scaling.items() if key not in unread})
    return rope


def _with_layer_types(config: Fields, num_layers: int) -> Fields:
    """Qwen3's config derives those that are unstated. A run that changes the number of layers repeats the first."""
    kinds = config.texts("layer_types")
    if not kinds and config.flag("use_sliding_window"):
        first_sliding = config.integer("max_window_layers") if "max_window_layers" in config else 28
        kinds = tuple("full_attention" if n < (first_sliding or 0) else "sliding_attention" for n in range(num_layers))
    if len(kinds) != num_layers:
        kinds = kinds[:1] * num_layers
    return config.with_values({"layer_types": kinds, "sliding_window": config.values.get("sliding_window", 4096)})


def _fixed_options(drafter: Drafter, run: Run) -> dict[str, Any]:
    """What SpecForge's models always do. A config may have a field for it, which only others read."""
    flags = {"norm_before_residual": False, "adjacent_pairs": False, "sample_from_anchor": run.strategy == "dspark"}
    fixed: dict[str, Any] = {name: value for name, value in flags.items() if name in drafter.method.flags}
    if isinstance(drafter.method, DFlash):
        windows = read_windows(_with_layer_types(run.config, drafter.num_layers), drafter.num_layers)
        fixed["patterns"] = with_causality(windows, "sliding")
    return fixed | {"logit_scale": 1.0, "rope": _trained_rope(drafter, run)}


def _as_trained(drafter: Drafter, run: Run) -> Drafter:
    sources = {name: source.replace("config", run.config_title, 1) for name, source in drafter.sources.items()}
    options = _fixed_options(drafter, run)
    sources |= dict.fromkeys(options.keys() - {"rope", "patterns"}, _FROM_CODE)
    if run.is_generated:
        sources["attention"] = FROM_DEFAULT
    recorded: dict[str, Any] = {}
    for name, value, source in _recorded_options(run):
        if recorded.setdefault(name, value) != value:
            message = f"{run.record.state.name} records two different lists of auxiliary layers."
            raise EaglekitError(Code.BAD_FILE, message, "Give the file as it was saved.")
        sources["taps" if name == "aux_layers" else name] = source
    return drafter.with_options(**options, **recorded, sources=sources)


def _compared_values(drafter: Drafter) -> dict[str, Any]:
    """Without the context, which may be raised after training, and what follows from the auxiliary layers."""
    attention = drafter.attention
    values = drafter.values() | {
        "taps": list(drafter.method.aux_layers) or None,
        "block_size": drafter.options.get("block_size"),
        "rope": attention.rope,
        "attention": f"windows {attention.windows}, {shown_causality(attention.patterns)}",
    }
    return {name: value for name, value in values.items() if name not in ("context", "tap_count")}


def _differences(stated: Drafter, trained: Drafter) -> Iterator[tuple[str, Any, Any]]:
    """A value that the config leaves out is no difference."""
    expected = _compared_values(trained)
    for name, found in _compared_values(stated).items():
        if found is None or (stated.sources.get(name) == FROM_DEFAULT and name != "attention"):
            continue
        is_same = found == expected[name]
        if name == "rope":
            is_same = same_rotation(found, expected[name], trained.attention.head_dim)
        if not is_same:
            yield name, found, expected[name]


def _require_strategy(drafter: Drafter, config: Fields, run: Run) -> None:
    if drafter.method.kind != run.strategy:
        message = f"The run trained {run.strategy}, but with {config.name} its tensors are {drafter.method.title}'s."
        raise EaglekitError(Code.BAD_FILE, message, _GIVE_IT)


def _check_config(trained: Drafter, run: Run, stored: Stored) -> Iterator[Finding]:
    """A config that only the record leads to is no error: a run's own options may override it."""
    config = run.given or run.config
    if run.strategy != "eagle3":
        config = _with_layer_types(config, trained.num_layers)
    anew = Stored(config, stored.conventions, stored.target, dict(stored.tensors), dict(stored.stored_names))
    stated = describe(anew)
    _require_strategy(stated, config, run)
    differences = list(_differences(stated, trained))
    if "taps" in anew.doubts - stored.doubts:
        differences.append(("taps", "lists that disagree", list(trained.method.aux_layers)))
    if run.strategy != "eagle3" and (layers := config.integer("num_hidden_layers")) not in (None, trained.num_layers):
        differences.append(("num_hidden_layers", layers, trained.num_layers))
    for name, found, expected in differences:
        yield Finding(
            Code.CONFIG_EDITED,
            f"{Path(config.name).name} gives {name} as {found}, but SpecForge trained with {expected}, which is used.",
            "error" if run.given else "warning",
            expected=str(expected),
            found=str(found),
            consequence="SpecForge's export would write that config, and engines would run another drafter.",
            fix="Convert the checkpoint, which writes what was trained.",
        )


def _check_layers(run: Run, stored: Stored) -> Iterator[Finding]:
    """Its EAGLE-3 has one layer, whatever it records."""
    recorded = run.record.state.size(f"{run.strategy}_draft_num_hidden_layers", limits.LAYERS)
    if run.strategy != "eagle3" and recorded not in (None, stored.num_layers):
        message = f"The run trained {recorded} layers, but the tensors make {stored.num_layers}."
        yield Finding(Code.TENSOR_MISSING, message, expected=str(recorded), found=str(stored.num_layers))


def _is_other_target(recorded: Input, target: Target) -> bool:
    source = target.source
    if source and source.revision and recorded.hub_id:
        return recorded.hub_id not in (source.name, f"{source.name}@{source.revision}")
    if source and recorded.sha256 and not target.bare:
        return not recorded.has_config_at(source.fetch("config.json"))
    return False


def _take_named_vocab_weights(run: Run, stored: Stored, target: Target) -> None:
    """A run can name other tensors of the target than those that engines share. They become the drafter's own."""
    for which, (name, key, usual) in _VOCAB_KEYS.items():
        named = run.record.provenance.text(key)
        if named in (None, usual) or name in stored.tensors or (which == "head" and target.ties_embeddings):
            continue
        tensor = target.tensors().get(named)
        if tensor and target.compare_vocab_weight(tensor, which, sample=True) == "different":
            stored.tensors[name], stored.stored_names[name] = tensor, named
            stored.sources[which] = f"{STATE_FILE} field {run.record.provenance.prefix}{key}"


@lru_cache(maxsize=1)
def _embedding_hash(table: Tensor, rows: int, dtype: str) -> str:
    import torch

    from eaglekit.io.formats.torch import to_torch

    values = to_torch(with_rows(table, rows)).to(getattr(torch, dtype))
    hasher = hashlib.sha256(f"{EMBEDDING}{values.dtype}{tuple(values.shape)}".encode())
    hasher.update(values.view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _has_trained_embedding(run: Run, stored: Stored) -> bool | None:
    """Whether the target's is the frozen one that was left out. None if that would take a download to tell."""
    recorded, dtype = run.record.state.text(EMBEDDING_HASH), run.record.provenance.text("torch_dtype")
    table = stored.tensors.get(EMBEDDING) or (stored.target and stored.target.vocab_weight("embedding"))
    if not (recorded and table and table.location) or dtype not in ("bfloat16", "float16", "float32"):
        return None
    return _embedding_hash(table, stored.axis("t2d", 0) or table.rows, dtype) == recorded


def _check_target(run: Run, stored: Stored, overrides: Overrides) -> Iterator[Finding]:
    recorded, target = run.record.target, stored.target
    is_same = _has_trained_embedding(run, stored)
    was_copied = run.strategy != "eagle3" or run.record.provenance.flag("load_target_embedding") is not False
    if not (was_copied or is_same or EMBEDDING in stored.tensors):
        yield Finding(
            Code.EMBEDDING_MISSING,
            "The run did not copy the target's embedding (load_target_embedding), and SpecForge did not save its own.",
            "warning" if overrides.embedding == "target" else "error",
            consequence="It would be served with another embedding than it was trained with.",
            fix="Train with load_target_embedding. To measure it with the target's, pass --set embedding=target.",
        )
    elif recorded and target and (is_same is False or _is_other_target(recorded, target)):
        difference = "has another embedding" if is_same is False else "is another model, or has another config"
        yield Finding(
            Code.WRONG_TARGET,
            f"The drafter was trained on {recorded.short_name}, and this target {difference}.",
            "warning",
            consequence="Fewer drafts may be accepted.",
            fix="If that is meant, `eaglekit validate` measures it on this target.",
        )


def apply_run(drafter: Drafter, run: Run, stored: Stored, overrides: Overrides) -> Drafter:
    """From the drafter of `run.config` to the one that was trained. Findings and doubts go to `stored`."""
    _require_strategy(drafter, run.config, run)
    if stored.target:
        _take_named_vocab_weights(run, stored, stored.target)
    trained = _as_trained(drafter, run)
    stored.doubts.discard("sample_from_anchor")
    if trained.sources.get("taps", "").startswith(STATE_FILE):
        stored.settle_aux_layers()
    if run.is_generated:
        stored.doubts |= {"rope", "eps"}
    else:
        stored.findings += _check_config(trained, run, stored)
    if run.doubt:
        stored.findings.append(Finding(Code.VALUE_ASSUMED, run.doubt, "warning", fix=_GIVE_ORIGINAL))
    stored.findings += [*_check_layers(run, stored), *_check_target(run, stored, overrides)]
    return trained
