"""Plan a conversion: run the transforms, spell the result, and confirm it by reading it as each engine would."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from eaglekit.conversion.builder import PlanBuilder, Publication, Step, TargetChanges
from eaglekit.conversion.spelling import Spelled, spell
from eaglekit.conversion.transforms.biases import normalise_biases
from eaglekit.conversion.transforms.blocks import (
    add_markov_head_if_needed,
    merge_mask_embedding,
    reorder_pairs_if_needed,
    warn_of_replaced_weights,
)
from eaglekit.conversion.transforms.config import (
    describe_reading,
    move_overrides_to_overlay,
    name_image_token,
    normalise_rope,
    raise_context,
)
from eaglekit.conversion.transforms.ignore_list import normalise_ignore_list
from eaglekit.conversion.transforms.kv_heads import normalise_kv_heads
from eaglekit.conversion.transforms.precision import cast_weights, dequantize_if_needed, quantized_weights
from eaglekit.conversion.transforms.vocabulary import normalise_sharing, normalise_vocabulary
from eaglekit.drafters.checks.drafter import REPAIRED, open_drafter, unrepaired
from eaglekit.drafters.checks.overrides import check_overrides
from eaglekit.drafters.layouts.read import Trained
from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target, open_target
from eaglekit.drafters.spec.weights import TOKEN_MAP
from eaglekit.engines.catalogue import DEFAULT_ENGINE
from eaglekit.engines.compare import read_as
from eaglekit.engines.deployment import Deployment, EngineChoice, choose_engines
from eaglekit.engines.reading import EngineReading
from eaglekit.engines.releases.faults import without_unable_runners
from eaglekit.engines.shared.precision import may_overflow, with_overflow_settled
from eaglekit.findings import Code, Finding, errors, failures, listing, naming
from eaglekit.io.formats.checkpoint import Checkpoint
from eaglekit.options import Conversion, Options, Overrides

_SETTLED = (*REPAIRED, Code.LAYER_COUNT, Code.TIED_HEAD, Code.VOCABULARY_PADDED)  # the steps put these right


def _is_kept(name: str, trained: Trained, converted: Drafter) -> bool:
    if name == TOKEN_MAP and not trained.findings:
        return True  # it is always made anew, with the same values
    return converted.weights[name] is trained.drafter.weights.get(name)


def tensor_fates(trained: Trained, converted: Drafter, spelled: Spelled) -> dict[str, str]:
    fates = {stored: f"dropped: {why}" for stored, why in trained.dropped.items()}
    for name, stored in trained.stored_names.items():
        if name not in converted.weights:
            fates.setdefault(stored, "dropped: see the changes")
            continue
        fates[stored] = "kept" if _is_kept(name, trained, converted) else "rewritten"
        if spelled.names[name] != [stored]:
            fates[stored] += f" as {' and '.join(spelled.names[name])}"
    for name in converted.weights.keys() - trained.stored_names.keys():
        fates[spelled.names[name][0]] = "added"
    return dict(sorted(fates.items()))


def describe_names(plan: PlanBuilder, trained: Trained, output: Checkpoint) -> None:
    before = listing(trained.checkpoint.config.texts("architectures"))
    after = listing(output.config.texts("architectures")) or f"GGUF {plan.drafter.method.kind}"
    renamed = trained.checkpoint.tensors.keys() - output.tensors.keys() - trained.dropped.keys()

    changes = []
    if before != after:
        changes.append(f"architecture {before or 'none'} -> {after}")
    if renamed:
        changes.append(f"{len(renamed)} tensor names changed")
    if changes:
        plan.did("names", "; ".join(changes), "the reader's spelling")
    else:
        plan.skipped("names", "the architecture and tensors have the reader's names")


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    trained: Trained
    target: Target  # as it was given
    options: Options
    output: Checkpoint
    drafter: Drafter  # as transformed
    deployment: Deployment  # with the target as changed
    target_changes: TargetChanges
    steps: tuple[Step, ...]
    tensors: dict[str, str]  # what became of each stored tensor
    readings: tuple[EngineReading, ...]
    findings: tuple[Finding, ...]
    publication: Publication | None

    @property
    def overlay(self) -> Path | None:
        """Where the target's overlay goes, if it needs one."""
        return self.options.convert.target_out if self.target_changes else None


def conversion_engines(options: Conversion) -> EngineChoice:
    return choose_engines(options.engines if options.engines or options.layout else [DEFAULT_ENGINE])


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
    reorder_pairs_if_needed(builder)
    move_overrides_to_overlay(builder)
    name_image_token(builder)
    merge_mask_embedding(builder)
    normalise_vocabulary(builder)
    add_markov_head_if_needed(builder)
    builder.releases = without_unable_runners(builder.releases, builder.drafter)
    normalise_sharing(builder)
    warn_of_replaced_weights(builder)
    normalise_kv_heads(builder)
    normalise_biases(builder)
    dequantize_if_needed(builder, quantized_weights(trained.drafter))
    normalise_ignore_list(builder)
    cast_weights(builder)


def plan_conversion(
    trained: Trained,
    deployment: Deployment,
    options: Options,
    *,
    is_trial: bool = False,
    publication: Publication | None = None,
) -> Plan:
    """Raises `Refusal`, or gives a plan whose findings hold an error, when no files would do. A trial reads little,
    and must not be written."""
    target, selection = deployment.target, deployment.engines.named
    builder = PlanBuilder(
        drafter=trained.drafter,
        target=target,
        releases=selection.releases,
        findings=check_overrides(trained, options.overrides, target),
        options=options.convert,
        serving=deployment.serving,
        publication=publication,
        is_trial=is_trial,
    )
    with naming(trained.checkpoint.name, target.name):
        _transform(builder, trained)
        spelled = spell(builder, trained)
        describe_names(builder, trained, spelled.checkpoint)
        deployment = replace(deployment, target=builder.target_changes.changed_target(target))
        readings = [
            read_as(release, spelled.checkpoint, builder.drafter, deployment, sample=is_trial)
            for release in builder.releases
        ]
    if any(map(may_overflow, readings)) and not publication:  # what is published is measured first
        deployment = replace(deployment, dtype="bfloat16")
    readings = selection.counted(map(with_overflow_settled, readings))
    return Plan(
        trained=trained,
        target=target,
        options=options,
        output=spelled.checkpoint,
        drafter=builder.drafter,
        deployment=deployment,
        target_changes=builder.target_changes,
        steps=tuple(sorted(builder.steps, key=lambda step: not step.applied)),
        tensors=tensor_fates(trained, builder.drafter, spelled),
        readings=tuple(readings),
        findings=(*builder.findings, *_findings_of(readings)),
        publication=publication,
    )


def read_back(plan: Plan, draft: Path, overlay: Path | None) -> list[Finding]:
    """Read the written files as trained, and as each engine would. Gives whatever error that shows."""
    target = open_target(overlay, plan.deployment.settings.hf_overrides) if overlay else plan.deployment.target
    written, findings = open_drafter(draft, Overrides(), target)
    deployment = replace(plan.deployment, target=target)
    readings = [read_as(planned.release, written.checkpoint, written.drafter, deployment) for planned in plan.readings]
    return failures(findings) + errors(_findings_of(map(with_overflow_settled, readings)))
