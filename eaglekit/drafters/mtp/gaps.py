"""What a head's decoder layer lacks, by the model's own layers and its config."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from eaglekit.drafters.mtp.families import Family
from eaglekit.drafters.spec.target import EXPERT_COUNTS, Target

_NORMS = ("input_layernorm", "post_attention_layernorm")
_WEIGHT = re.compile(r"\.(q?weight|weight_packed)$|\.experts\.")


def module_of(tensor: str) -> str:
    """All the experts of a layer are one module."""
    home, experts, _ = tensor.partition(".experts.")
    return f"{home}.experts" if experts else tensor.rpartition(".")[0]


def weighted_modules(tensors: Iterable[str]) -> list[str]:
    """Not those that hold only a scale or a bias."""
    return list(dict.fromkeys(module_of(name) for name in tensors if _WEIGHT.search(name)))


def stated_experts(model: Target) -> int:
    return next(filter(None, map(model.text.integer, ("mtp_num_experts", *EXPERT_COUNTS))), 0)


def expert_count(tensors: Iterable[str]) -> int:
    """Of those that are stored one by one."""
    return len({found[1] for name in tensors if (found := re.search(r"\.experts\.(\d+)\.", name))})


def layer_gaps(held: Sequence[str], own: Iterable[str], family: Family, model: Target) -> Iterator[str]:
    """`held` is named from inside the layer. A block is incomplete if it is part of one of the model's `own`, and
    holds all of none."""
    ours = {family.renames.get(f"{name}.", name).removesuffix(".") for name in weighted_modules(held)}
    if not ours:
        return
    blocks: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by name, and then by layer
    for module in weighted_modules(own):
        layer, _, name = module.partition("layers.")[2].partition(".")
        blocks[name.partition(".")[0]][layer].add(name)
    yield from (f"{norm}.*" for norm in _NORMS if norm in blocks and norm not in ours)
    for block, layers in blocks.items():
        mine = {name for name in ours if name.startswith(f"{block}.")}
        if mine and not any(mine >= theirs for theirs in layers.values()):
            gaps = (sorted(theirs - mine) for theirs in layers.values() if mine < theirs)
            yield from (f"{name}.*" for name in min(gaps, key=len, default=[]))
    if 0 < expert_count(held) < stated_experts(model):
        yield f"* of {stated_experts(model) - expert_count(held)} experts"
