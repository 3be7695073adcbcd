"""Options that the rest of a request leaves without effect. They are never dropped silently."""

from collections.abc import Mapping

from eaglekit.findings import Code, Finding
from eaglekit.recipe.options import Conversion, Decoding, Gates, Prompts


def unused_findings(cases: Mapping[str, object]) -> list[Finding]:
    """A warning for each message whose condition holds."""
    return [Finding(Code.OPTION_UNUSED, message, "warning") for message, applies in cases.items() if applies]


def unused_in_measuring(decoding: Decoding, gates: Gates = Gates()) -> list[Finding]:
    tree = decoding.tree
    return unused_findings(
        {
            f"k={decoding.k} is not used: the tree's steps set the depth.": tree
            and decoding.k not in (Decoding.k, tree.steps),
            "max_k is not reported: a tree has no chains to compare.": tree and decoding.max_k,
            "draft_cost is not used: it chooses among chains, not trees.": tree and decoding.draft_cost is not None,
            "tolerance is not used: there is no baseline.": gates.tolerance != Gates.tolerance and not gates.baseline,
        }
    )


def unused_in_converting(options: Conversion, prompts: Prompts, *, only_gguf: bool) -> list[Finding]:
    return unused_findings(
        {
            "The shard size is not used: a GGUF drafter is one file.": only_gguf and options.max_shard_bytes,
            "The prompts are not used: convert measures only around --average-kv-heads.": prompts != Prompts()
            and not options.average_kv_heads,
        }
    )
