"""Read a checkpoint as the drafter that was trained."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from eaglekit.drafter import Drafter
from eaglekit.files import limits
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.files.dtypes import Array
from eaglekit.files.fields import Fields
from eaglekit.files.quantized import fold_quantized, read_quantization
from eaglekit.findings import Code, Finding
from eaglekit.layouts.canonical import GUESSABLE, GUESSED, apply_canonical
from eaglekit.layouts.geometry import DEFAULT, Describer
from eaglekit.layouts.names import name_tensors, reorder_pairs
from eaglekit.layouts.overrides import apply_overrides
from eaglekit.layouts.table import OUR_KEY, Layout, choose_layout
from eaglekit.layouts.token_map import settle_map
from eaglekit.recipe.options import Overrides
from eaglekit.rope import frequencies
from eaglekit.target import Target

_CARRIED = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, slots=True)
class Trained:
    """The drafter as trained, and what the reading noticed. It may hold unknown tensors, for the rules to report."""

    drafter: Drafter
    checkpoint: Checkpoint
    layout: Layout
    findings: tuple[Finding, ...]
    stored_names: Mapping[str, str]  # by canonical name
    dropped: Mapping[str, str]  # the reason, by stored name
    members: Array | None  # the tokens that t2d marks
    stated_layers: int | None
    stated_tied: bool
    token_fields: Mapping[str, object]  # special token ids, carried into the output
    guesses: tuple[str, ...]  # the values that nothing settles, of GUESSABLE


def _token_fields(config: Fields) -> dict[str, object]:
    return {key: config.values[key] for key in _CARRIED if config.values.get(key) is not None}


def _guesses(drafter: Drafter, describer: Describer, findings: list[Finding], overrides: Overrides) -> tuple[str, ...]:
    sources = drafter.sources
    guessed = {name for name in GUESSABLE if sources.get(name) in (DEFAULT, GUESSED)}
    if describer.layout.name != "speculators" and sources.get("norm_before_residual") == DEFAULT:
        guessed.discard("norm_before_residual")  # no other trainer has the option
    if describer.taps_disagree and sources["taps"].startswith("config field"):
        guessed.add("taps")
    if any(finding.code is Code.MAP_ABSOLUTE and finding.severity == "warning" for finding in findings):
        guessed.add("token_map")
    if overrides.token_map:
        guessed.discard("token_map")
    return tuple(name for name in GUESSABLE if name in guessed)


def read_drafter(checkpoint: Checkpoint, overrides: Overrides = Overrides(), target: Target | None = None) -> Trained:
    """With a target, unstated taps become the default for its depth."""
    layout = choose_layout(checkpoint, overrides.layout)
    flat = layout.flatten(checkpoint)
    config = flat.config
    quantization = read_quantization(config, flat.modelopt)
    named = name_tensors(fold_quantized(flat.tensors, quantization))
    describer = Describer(layout, config, named, target)
    drafter = describer.describe()
    drafter, members, findings = settle_map(
        drafter, named, checkpoint.source, overrides.token_map, config.size("truncated_vocab_size")
    )
    weights = reorder_pairs(named.tensors, drafter.head_dim, interleave=False) if drafter.llama4 else named.tensors
    quantized = any(tensor.parts for tensor in weights.values())
    drafter = replace(drafter, weights=weights, quantization=quantization if quantized else None)
    if OUR_KEY in config:
        drafter, edited = apply_canonical(drafter, config.section(OUR_KEY))
        findings += edited
    held = drafter.weights.keys()
    drafter = apply_overrides(drafter, overrides, target)
    dropped = {
        named.stored.get(name, name): "replaced or switched off by an override"
        for name in held - drafter.weights.keys()
    }
    if drafter.tap_count and not drafter.taps:
        taps = target.default_taps if target else ()
        drafter = replace(drafter, taps=taps, sources={**drafter.sources, "taps": DEFAULT})
    frequencies(drafter.rope, drafter.head_dim)  # refuses a rotation that cannot be computed
    return Trained(
        drafter,
        checkpoint,
        layout,
        (*describer.findings, *findings),
        named.stored,
        named.dropped | dropped,
        members,
        config.size("num_hidden_layers", limits.LAYERS),
        bool(config.flag("tie_word_embeddings")),
        _token_fields(config),
        _guesses(drafter, describer, findings, overrides),
    )
