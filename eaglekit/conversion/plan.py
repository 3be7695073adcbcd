"""Plan a conversion: run the transforms, spell the result, and confirm it by reading it as each engine would."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from eaglekit.conversion.account import describe_names, tensor_fates
from eaglekit.conversion.biases import normalise_biases
from eaglekit.conversion.blocks import add_markov_head_if_needed, merge_mask_embedding, warn_of_replaced_tables
from eaglekit.conversion.builder import PlanBuilder, Publication, Step
from eaglekit.conversion.dtype import cast_weights
from eaglekit.conversion.ignore_list import normalise_ignore_list
from eaglekit.conversion.kv_heads import normalise_kv_heads
from eaglekit.conversion.quantization import dequantize_if_needed, quantized_weights
from eaglekit.conversion.rope import normalise_rope
from eaglekit.conversion.spelling import spell
from eaglekit.conversion.tables import normalise_tables
from eaglekit.conversion.target_changes import TargetChanges
from eaglekit.conversion.values import describe_reading, move_overrides_to_overlay, name_image_token, raise_context
from eaglekit.conversion.vocabulary import normalise_vocabulary
from eaglekit.engines.catalogue import DEFAULT_ENGINE, Selection, select_releases
from eaglekit.engines.faults import without_unable_runners
from eaglekit.engines.reading import Deployment, EngineReading
from eaglekit.files.checkpoint import Checkpoint
from eaglekit.findings import Code, Finding, errors, failures, naming
from eaglekit.layouts.read import Trained
from eaglekit.recipe.options import Conversion, Options, Overrides
from eaglekit.rules.blocks import with_default_k
from eaglekit.rules.drafter import REPAIRED, open_drafter, unrepaired
from eaglekit.rules.engine import read_as
from eaglekit.rules.overrides import check_overrides
from eaglekit.spec.target import Target, open_target

_SETTLED = (*REPAIRED, Code.LAYER_COUNT, Code.TIED_HEAD, Code.VOCABULARY_PADDED)  # the steps put these right


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    trained: Trained
    target: Target  # as it was given
    options: Options
    output: Checkpoint
    deployment: Deployment  # the transformed drafter, and the target as changed
    target_changes: TargetChanges
    steps: tuple[Step, ...]
    tensors: dict[str, str]  # what became of each stored tensor
    readings: tuple[EngineReading, ...]
    findings: tuple[Finding, ...]
    k: int  # for the launch commands
    publication: Publication | None

    @property
    def overlay(self) -> Path | None:
        """Where the target's overlay goes, if it needs one."""
        return self.options.convert.target_out if self.target_changes else None


def chosen_releases(options: Conversion) -> Selection:
    if options.engines or options.layout:
        return select_releases(options.engines)
    return select_releases([DEFAULT_ENGINE])


def outlasting(findings: list[Finding]) -> list[Finding]:
    """Those of the source that still matter: all of them, if it cannot be converted."""
    if unrepaired(findings):
        return findings
    return [finding for finding in findings if finding.undecided or finding.code not in _SETTLED]


def _findings_of(readings: Iterable[EngineReading]) -> list[Finding]:
    return [finding for reading in readings for finding in reading.findings]


def _transform(builder: PlanBuilder, trained: Trained) -> None:
    describe_reading(builder, trained)
    raise_context(builder)
    normalise_rope(builder)
    move_overrides_to_overlay(builder)
    name_image_token(builder)
    merge_mask_embedding(builder)
    normalise_vocabulary(builder)
    add_markov_head_if_needed(builder)
    builder.releases = without_unable_runners(builder.releases, builder.drafter)
    normalise_tables(builder)
    warn_of_replaced_tables(builder)
    normalise_kv_heads(builder)
    normalise_biases(builder)
    dequantize_if_needed(builder, quantized_weights(trained.drafter))
    normalise_ignore_list(builder)
    cast_weights(builder)


def plan_conversion(
    trained: Trained,
    target: Target,
    options: Options,
    *,
    is_trial: bool = False,
    publication: Publication | None = None,
) -> Plan:
    """Raises `Refusal`, or gives a plan whose findings hold an error, when no files would do. A trial reads little,
    and must not be written."""
    selection = chosen_releases(options.convert)
    builder = PlanBuilder(
        drafter=trained.drafter,
        target=target,
        releases=selection.releases,
        findings=check_overrides(trained, options.overrides, target),
        options=options.convert,
        serving=options.serving,
        publication=publication,
        is_trial=is_trial,
    )
    with naming(trained.checkpoint.name, target.name):
        _transform(builder, trained)
        spelled = spell(builder, trained)
        describe_names(builder, trained, spelled.checkpoint)
        deployment = Deployment(builder.drafter, builder.target_changes.changed_target(target), options.serving)
        readings = [read_as(release, spelled.checkpoint, deployment, sample=is_trial) for release in builder.releases]
    readings = selection.counted(readings)
    return Plan(
        trained=trained,
        target=target,
        options=options,
        output=spelled.checkpoint,
        deployment=deployment,
        target_changes=builder.target_changes,
        steps=tuple(sorted(builder.steps, key=lambda step: not step.applied)),
        tensors=tensor_fates(trained, builder.drafter, spelled),
        readings=tuple(readings),
        findings=(*builder.findings, *_findings_of(readings)),
        k=with_default_k(options.decoding, [trained.drafter]).depth,
        publication=publication,
    )


def read_back(plan: Plan, draft: Path, overlay: Path | None) -> list[Finding]:
    """Read the written files as trained, and as each engine would. Gives whatever error that shows."""
    target = open_target(overlay, plan.options.serving.hf_overrides) if overlay else plan.deployment.target
    written, findings = open_drafter(draft, Overrides(), target)
    deployment = replace(plan.deployment, trained=written.drafter, target=target)
    readings = [read_as(planned.release, written.checkpoint, deployment) for planned in plan.readings]
    return failures(findings) + errors(_findings_of(readings))
