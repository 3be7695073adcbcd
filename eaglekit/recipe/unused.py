"""Options that the others leave without effect. They are never dropped silently."""

from collections.abc import Iterator

from eaglekit.findings import Code, Finding
from eaglekit.recipe.options import Gates, Options, Prompts


def unused(message: str) -> Finding:
    return Finding(Code.OPTION_UNUSED, message, "warning")


def unused_in_measuring(options: Options) -> Iterator[Finding]:
    decoding, gates = options.decoding, options.gates
    if decoding.tree:
        if decoding.k not in (None, decoding.tree.steps):
            yield unused(f"k={decoding.k} is not used: the tree's steps set the depth.")
        if decoding.max_k:
            yield unused("max_k is not reported: a tree has no chains to compare.")
    if gates.tolerance != Gates.tolerance and not gates.baseline:
        yield unused("tolerance is not used: there is no baseline.")


def unused_in_converting(options: Options, *, only_gguf: bool, is_measured: bool) -> Iterator[Finding]:
    if only_gguf and options.convert.max_shard_bytes:
        yield unused("The shard size is not used: a GGUF drafter is one file.")
    if options.prompts != Prompts() and not (is_measured or options.convert.average_kv_heads):
        yield unused("The prompts are not used: convert measures only around --average-kv-heads.")
