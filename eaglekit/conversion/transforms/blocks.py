"""Safe transforms of a block drafter: its mask's embedding, RoPE's pairs, and a Markov head for the anchor's row."""

from dataclasses import asdict
from typing import Any

from eaglekit.conversion.builder import PlanBuilder
from eaglekit.drafters.dflash.config import DFlash
from eaglekit.drafters.dspark.config import MARKOV_OUTPUT, MARKOV_TABLE, DSpark
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import VocabWeight
from eaglekit.drafters.spec.weights import EMBEDDING, HEAD, MASK_EMBEDDING
from eaglekit.engines.releases.release import Release
from eaglekit.io.formats.checkpoint import MASK_FILE
from eaglekit.io.tensors import filled

_IDLE_RANK = 16  # which every kernel takes


def merge_mask_embedding(plan: PlanBuilder) -> None:
    """The file stays where an engine would drop the embedding, and every engine takes the file."""
    blocks = [each.block for each in plan.classes().values() if each.block]
    all_take_it = all(block.takes_mask_file for block in blocks) and not plan.options.layout
    stays = all_take_it and not all(block.keeps_embedding for block in blocks)
    if MASK_EMBEDDING in plan.drafter.weights and not stays:
        plan.drafter = plan.drafter.with_mask_in_embedding(plan.target)
        plan.did("mask", f"wrote {MASK_FILE} into the mask token's row of the embedding", "few readers take that file")


def with_pairs_in_halves(drafter: Drafter) -> Drafter:
    if not drafter.options.get("adjacent_pairs"):
        return drafter
    reordered = {name: drafter.attention.with_usual_pairs(name, tensor) for name, tensor in drafter.weights.items()}
    return drafter.with_weights(reordered).with_options(adjacent_pairs=False)


def reorder_pairs_if_needed(plan: PlanBuilder) -> None:
    unable = [release for release, each in plan.classes().items() if each.block and not each.block.half_split]
    if unable and (reordered := with_pairs_in_halves(plan.drafter)) is not plan.drafter:
        plan.drafter = reordered
        plan.did("rope", "reordered the rotated rows into halves", f"{unable[0].name} cannot turn adjacent pairs")


def lacks_markov_head(drafter: Drafter) -> bool:
    return type(drafter.method) is DFlash or (isinstance(drafter.method, DSpark) and not drafter.method.markov_rank)


def with_idle_markov_head(drafter: Drafter) -> Drafter:
    """DSpark whose head adds nothing drafts exactly as DFlash does."""
    options: dict[str, Any] = asdict(drafter.method) | {"markov_rank": _IDLE_RANK, "markov_head_type": "vanilla"}
    drafter = drafter.with_options(method=DSpark(**options))
    zeros = {name: filled(drafter.expected[name].shape, drafter.dtype) for name in (MARKOV_TABLE, MARKOV_OUTPUT)}
    return drafter.with_weights(zeros)


def _needs_markov_head(release: Release, drafter: Drafter) -> bool:
    drafter_class = release.class_for(drafter)
    if not drafter_class or not drafter_class.block or not release.classes_of(DSpark.kind):
        return False
    if isinstance(drafter.method, DSpark):
        return True  # a rank of 0 stops some kernels, if not the engine itself
    return drafter.method.flags["sample_from_anchor"] and not drafter_class.block.anchor


def add_markov_head_if_needed(plan: PlanBuilder) -> None:
    if not lacks_markov_head(plan.drafter):
        return
    if needing := [release for release in plan.releases if _needs_markov_head(release, plan.drafter)]:
        plan.drafter = with_idle_markov_head(plan.drafter)
        why = f"{needing[0].name} lets the anchor's row draft only in DSpark with such a head"
        plan.did("anchor", "added a Markov head of zeros, which changes no draft", why)


def warn_of_replaced_weights(plan: PlanBuilder) -> None:
    """The speculators package loads the target's over a block drafter's own, unless that is a reduced head."""
    drafter = plan.drafter
    if plan.options.layout != "speculators" or not isinstance(drafter.method, DFlash):
        return
    vocab_weights: dict[VocabWeight, str] = {"embedding": EMBEDDING}
    if drafter.draft_vocab_size == drafter.vocab_size:
        vocab_weights["head"] = HEAD
    for which, name in vocab_weights.items():
        own = drafter.weights.get(name)
        if own and plan.target.compare_vocab_weight(own, which, sample=True) == "different":
            plan.warn_of_loss(f"The speculators package replaces this drafter's own {which} with the target's.")
