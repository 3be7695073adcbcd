"""Read a checkpoint as the drafter that was trained."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.layouts.canonical import FROM_GUESS, FROM_KEY, GUESSABLE, apply_canonical, earlier_losses
from eaglekit.drafters.layouts.describe import describe
from eaglekit.drafters.layouts.names import add_tensors, reorder_pairs
from eaglekit.drafters.layouts.overrides import apply_overrides
from eaglekit.drafters.layouts.specforge import apply_run, open_run
from eaglekit.drafters.layouts.table import OUR_KEY, Layout, choose_layout
from eaglekit.drafters.layouts.token_map import read_token_map
from eaglekit.drafters.layouts.unsupported import check_trainer, refuse_misfit, refuse_unknown_format
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.stored import FROM_DEFAULT, FROM_USER, Stored
from eaglekit.drafters.spec.target import Target
from eaglekit.drafters.spec.weights import MASK_EMBEDDING
from eaglekit.findings import Finding
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import COMPANION_FILES, MASK_FILE, MISTRAL_FILE, Checkpoint
from eaglekit.io.quantization.config import Quantization, read_quantization
from eaglekit.io.quantization.folding import fold_quantized
from eaglekit.io.tensors import Array
from eaglekit.io.text import digest
from eaglekit.nn.rope import frequencies
from eaglekit.options import Overrides

_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_RISKY_DEFAULTS = ("taps", "rope", "eps")  # trainers often use other values, and do not say so


@dataclass(frozen=True, slots=True, kw_only=True)
class Trained:
    """The drafter as trained, and what the reading noticed. It may hold unknown tensors, for the rules to report."""

    drafter: Drafter
    checkpoint: Checkpoint
    layout: Layout
    findings: tuple[Finding, ...]
    stored_names: Mapping[str, str]  # by canonical name
    dropped: Mapping[str, str]  # the reason, by stored name
    marked_ids: Array | None  # by t2d
    stated_layers: int | None
    stated_tied: bool
    token_fields: Mapping[str, object]  # special token ids, carried into the output
    guesses: tuple[str, ...]  # the values that nothing settles, of GUESSABLE
    losses: tuple[str, ...]  # what earlier conversions changed in what it computes


def stores_adjacent_pairs(drafter: Drafter, layout: Layout) -> bool:
    """Whether the rows of q and k are reordered into halves as they are read."""
    return drafter.method.interleaves_rotation or layout.conventions.interleaves_rotation


def _with_stored_weights(
    drafter: Drafter, stored: Stored, quantization: Quantization | None, *, reorder: bool
) -> Drafter:
    weights = stored.tensors
    if reorder:
        weights = reorder_pairs(weights, drafter.attention.head_dim, interleave=False)
    is_quantized = any(tensor.parts for tensor in weights.values())
    return replace(drafter, weights=weights, quantization=quantization if is_quantized else None)


def _with_default_aux_layers(drafter: Drafter, target: Target | None) -> Drafter:
    if drafter.method.aux_layers or not drafter.method.num_aux_layers:
        return drafter
    aux_layers = drafter.method.default_aux_layers(target) if target else ()
    return drafter.with_options(aux_layers=aux_layers, sources={**drafter.sources, "taps": FROM_DEFAULT})


def _guesses(drafter: Drafter, stored: Stored, overrides: Overrides) -> tuple[str, ...]:
    def is_guess(name: str) -> bool:
        source = drafter.sources.get(name)
        if source in (FROM_USER, FROM_KEY) or (name == "token_map" and overrides.token_map):
            return False
        return source == FROM_GUESS or name in stored.doubts or (source == FROM_DEFAULT and name in _RISKY_DEFAULTS)

    return tuple(filter(is_guess, GUESSABLE))


def _token_fields(config: Fields) -> dict[str, object]:
    return {key: config.values[key] for key in _TOKEN_FIELDS if config.values.get(key) is not None}


def read_drafter(checkpoint: Checkpoint, overrides: Overrides = Overrides(), target: Target | None = None) -> Trained:
    """With a target, unstated auxiliary layers become the default for its depth."""
    run = open_run(checkpoint, target)
    configured = replace(checkpoint, config=run.config) if run else checkpoint
    layout = choose_layout(configured, overrides.layout)
    flat = layout.flatten(configured)
    config = flat.config
    quantization = read_quantization(config, flat.modelopt)
    refuse_unknown_format(quantization)
    stored = Stored(config, layout.conventions, target)
    add_tensors(stored, fold_quantized(flat.tensors, quantization))

    drafter = describe(stored)
    if run:
        drafter = apply_run(drafter, run, stored, overrides)
    drafter, marked_ids = read_token_map(drafter, stored, source=checkpoint.source, overrides=overrides)
    if checkpoint.mask_file and isinstance(drafter.method, DFlash):
        stored.tensors[MASK_EMBEDDING] = checkpoint.mask_file.vector
        stored.stored_names[MASK_EMBEDDING] = MASK_FILE
    if reorder := stores_adjacent_pairs(drafter, layout) and overrides.adjacent_pairs is not False:
        overrides = replace(overrides, adjacent_pairs=None)
    drafter = _with_stored_weights(drafter, stored, quantization, reorder=reorder)
    if OUR_KEY in config:
        drafter, edits = apply_canonical(drafter, config.section(OUR_KEY))
        stored.findings += edits

    if layout.is_catch_all and not overrides.layout:
        unknown = [stored.stored_names[name] for name in drafter.weights if name not in drafter.expected]
        missing = [weight.name for weight in drafter.missing_weights()]
        refuse_misfit(checkpoint, target, unknown=unknown, missing=missing)
    if not overrides.layout and drafter.method.architecture(drafter) not in config.texts("architectures"):
        stored.findings += check_trainer(configured, target, layout.name)

    if overrides.taps:
        stored.settle_aux_layers()

    held = drafter.weights.keys()
    drafter = _with_default_aux_layers(apply_overrides(drafter, overrides, target), target)
    for name in held - drafter.weights.keys():
        stored.dropped[stored.stored_names.get(name, name)] = "replaced or switched off by an override"
    frequencies(drafter.attention.rope, drafter.attention.head_dim)  # refuses a rotation that cannot be computed
    return Trained(
        drafter=drafter,
        checkpoint=replace(checkpoint, token_list=str(overrides.token_list)) if overrides.token_list else checkpoint,
        layout=layout,
        findings=tuple(stored.findings),
        stored_names=stored.stored_names,
        dropped=stored.dropped,
        marked_ids=marked_ids,
        stated_layers=config.size("num_hidden_layers", limits.LAYERS),
        stated_tied=bool(config.flag("tie_word_embeddings")),
        token_fields=_token_fields(config),
        guesses=_guesses(drafter, stored, overrides),
        losses=earlier_losses(config.section(OUR_KEY), checkpoint.source),
    )


def drafter_fingerprint(trained: Trained) -> str:
    source, checkpoint = trained.checkpoint.source, trained.checkpoint
    if source is None:
        return digest([checkpoint.config.values, checkpoint.checksum])
    companions = [
        file for file in COMPANION_FILES if file in source.files and file not in ("config.json", MISTRAL_FILE)
    ]
    return digest([checkpoint.config.values, [source.sha256(file) for file in (*checkpoint.files, *companions)]])
