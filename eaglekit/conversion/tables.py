"""Safe transform: drop a table that equals the target's, or add the target's where it cannot be shared."""

from eaglekit.conversion.work import Refusal, Work
from eaglekit.drafter import EMBEDDING, HEAD, MAP
from eaglekit.findings import Code
from eaglekit.rules.engine import TABLES, against_target
from eaglekit.target import Table

_NAME = "embeddings"


def _drop_copy(work: Work, table: Table, why: str, *, must: bool) -> None:
    drafter, name = work.drafter, TABLES[table]
    own = drafter.weights[name]
    reduced = table == "head" and MAP in drafter.weights
    equality = "different" if reduced else against_target(own, table, work.target, sample=False)
    if equality is None and must:
        work.target.require(table)
    if equality == "equal":
        work.change({name: None})
        work.did(_NAME, f"dropped {name}, which equals the target's", why)
    elif must:
        raise Refusal(
            f"The drafter's {table} differs from the target's, so it is not dropped, though {why}.",
            f"It may be trained. If `eaglekit diagnose` shows that it is not, pass --set {table}=target.",
            Code.TABLE_REPLACED,
        )


def _add_copy(work: Work, table: Table, why: str) -> None:
    name = TABLES[table]
    if name not in work.drafter.weights:
        work.change({name: work.target.require(table)})
        work.did(_NAME, f"added the target's {table} as {name}", why)


def normalise_tables(work: Work) -> None:
    mode, eagle3, steps = work.options.embeddings, work.drafter.kind == "eagle3", len(work.steps)
    if mode == "tie" and work.serving.pipeline_parallel:
        raise Refusal("Pipeline parallelism needs the embedding in the file.", "Leave out --embeddings tie.")
    if mode == "tie" and EMBEDDING in work.drafter.weights:
        _drop_copy(work, "embedding", "--embeddings tie asks for it", must=True)
    if HEAD in work.drafter.weights and not eagle3 and not work.drafter.llama4:
        _drop_copy(work, "head", "EAGLE-1 always uses the target's head", must=True)
    elif HEAD in work.drafter.weights and mode == "tie":
        _drop_copy(work, "head", "--embeddings tie asks for it", must=False)
    if mode == "copy" or work.serving.pipeline_parallel:
        why = "--embeddings copy asks for it" if mode else "the last pipeline stage cannot share it"
        _add_copy(work, "embedding", why)
    if eagle3 and (mode == "copy" or work.options.layout == "original"):
        _add_copy(work, "head", "--embeddings copy asks for it" if mode else "the original code shares no head")
    if len(work.steps) == steps:
        held = " and ".join(table for table, name in TABLES.items() if name in work.drafter.weights)
        work.skipped(_NAME, f"the drafter keeps its own {held}" if held else "the engine shares the target's tables")
