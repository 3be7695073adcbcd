"""Safe transform: drop a table that equals the target's, or add the target's where it cannot be shared."""

from eaglekit.conversion.builder import PlanBuilder, Refusal
from eaglekit.engines.release import Fault
from eaglekit.findings import Code
from eaglekit.rules.engine import TABLES, own_table_against_target
from eaglekit.spec.target import Table

_NAME = "embeddings"
_TIE_ASKED = "--embeddings tie asks for it"
_COPY_ASKED = "--embeddings copy asks for it"


def _drop_copy(plan: PlanBuilder, table: Table, why: str, *, must: bool) -> None:
    name = TABLES[table]
    if name not in plan.drafter.weights:
        return
    equality = own_table_against_target(plan.drafter, table, plan.target, sample=plan.is_trial)
    if equality is None and must:
        plan.target.require(table)
    if equality in ("equal", "probably equal"):
        plan.drop_weights(name)
        plan.did(_NAME, f"dropped {name}, which equals the target's", why)
    elif must:
        raise Refusal(
            f"The drafter's {table} differs from the target's, so it is not dropped, though {why}.",
            f"It may be trained. If `eaglekit diagnose` shows that it is not, pass --set {table}=target.",
            Code.TABLE_REPLACED,
        )


def _add_copy(plan: PlanBuilder, table: Table, why: str) -> None:
    name = TABLES[table]
    if name not in plan.drafter.weights:
        plan.set_weights({name: plan.target.require(table)})
        plan.did(_NAME, f"added the target's {table} as {name}", why)


def _settle_embedding(plan: PlanBuilder) -> None:
    mode = plan.options.embeddings
    if mode == "tie" and plan.serving.pipeline_parallel:
        raise Refusal("Pipeline parallelism needs the embedding in the file.", "Leave out --embeddings tie.")
    if mode == "tie":
        _drop_copy(plan, "embedding", _TIE_ASKED, must=True)
    elif mode == "copy":
        _add_copy(plan, "embedding", _COPY_ASKED)
    elif plan.serving.pipeline_parallel:
        _add_copy(plan, "embedding", "the last pipeline stage cannot share it")
    elif skipping := plan.struck_by(Fault.IGNORES_STORED_EMBEDDING):
        _drop_copy(plan, "embedding", f"{skipping[0].name} does not load it", must=False)


def _settle_head(plan: PlanBuilder) -> None:
    mode, method = plan.options.embeddings, plan.drafter.method
    if not method.keeps_head:
        _drop_copy(plan, "head", f"{method.title} always uses the target's head", must=True)
    elif mode == "tie":
        _drop_copy(plan, "head", _TIE_ASKED, must=False)

    if not method.has_draft_vocabulary:
        return
    if mode == "copy":
        _add_copy(plan, "head", _COPY_ASKED)
    elif plan.options.layout == "original":
        _add_copy(plan, "head", "the original code shares no head")


def normalise_tables(plan: PlanBuilder) -> None:
    _settle_embedding(plan)
    _settle_head(plan)
    if not plan.mentions(_NAME):
        held = " and ".join(table for table, name in TABLES.items() if name in plan.drafter.weights)
        plan.skipped(_NAME, f"the drafter keeps its own {held}" if held else "the engine shares the target's tables")
