"""A plan while it is being made. Each transform either changes it and says why, or says why it was not needed."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from eaglekit.drafters.spec.drafter import Drafter
from eaglekit.drafters.spec.target import Target, describe_target, overridden
from eaglekit.engines.releases.faults import strikes
from eaglekit.engines.releases.release import DrafterClass, Fault, Release
from eaglekit.findings import Code, Finding
from eaglekit.io.fields import Fields
from eaglekit.io.quantization.config import Quantization
from eaglekit.io.tensors import Tensor
from eaglekit.io.text import Json
from eaglekit.options import Conversion, Serving


@dataclass(slots=True)
class TargetChanges:
    fields: Json = field(default_factory=dict)  # of config.json's top level
    text_fields: Json = field(default_factory=dict)  # of the language model's config
    overrides: Json = field(default_factory=dict)  # as --hf-overrides gives them
    quantization: Quantization | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.fields or self.text_fields or self.overrides or self.quantization or self.tensors)

    def changed_config(self, config: Json) -> Json:
        config = copy.deepcopy(overridden(config, self.overrides)) | self.fields
        text = config.get("text_config") or config
        text |= self.text_fields
        if self.quantization and self.quantization.config:
            home = config if "quantization_config" in config else text
            home["quantization_config"] = self.quantization.config
        return config

    def changed_target(self, target: Target) -> Target:
        quantization = self.quantization or target.quantization
        config = Fields(self.changed_config(dict(target.config.values)), target.config.name)
        modelopt = quantization.modelopt if quantization else None
        changed = describe_target(target.name, config, target.tensors, modelopt=modelopt, source=target.source)
        return replace(
            changed,
            adapter=target.adapter,
            bare=target.bare,
            idle_overrides=target.idle_overrides.union(self.overrides),
        )


@dataclass(frozen=True, slots=True)
class Step:
    transform: str
    applied: bool
    what: str
    why: str = ""


class Refusal(Exception):
    """No files would do what was asked."""

    def __init__(self, message: str, fix: str, code: Code = Code.CANNOT_CONVERT) -> None:
        super().__init__(message)
        self.finding = Finding(code, message, fix=fix)


@dataclass(frozen=True, slots=True)
class Publication:
    """What a folder that is to be published calls a local target."""

    target: str  # where a config must name one
    base_model: str | None  # the Hub id that the user states for it


@dataclass(slots=True, kw_only=True)
class PlanBuilder:
    drafter: Drafter
    target: Target
    releases: tuple[Release, ...]
    options: Conversion
    serving: Serving
    publication: Publication | None = None
    is_trial: bool = False  # only to learn whether it would succeed: large embeddings and heads are sampled
    target_changes: TargetChanges = field(default_factory=TargetChanges)
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def classes(self, drafter: Drafter | None = None) -> dict[Release, DrafterClass]:
        """The class that would serve the drafter, in each chosen release that has one."""
        found = {release: release.class_for(drafter or self.drafter) for release in self.releases}
        return {release: drafter_class for release, drafter_class in found.items() if drafter_class}

    def struck_by(self, fault: Fault) -> list[Release]:
        return [release for release in self.releases if strikes(fault, release, self.drafter, self.target)]

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.drafter = self.drafter.with_weights(weights)

    def drop_weights(self, *names: str) -> None:
        self.drafter = self.drafter.without(*names)

    def set_options(self, **options: Any) -> None:
        self.drafter = self.drafter.with_options(**options)

    def did(self, transform: str, what: str, why: str) -> None:
        self.steps.append(Step(transform, True, what, why))

    def skipped(self, transform: str, why: str) -> None:
        self.steps.append(Step(transform, False, "not needed", why))

    def mentions(self, transform: str) -> bool:
        return any(step.transform == transform for step in self.steps)

    def warn_of_loss(self, message: str) -> None:
        self.findings.append(Finding(Code.LOSSY, message, "warning"))
