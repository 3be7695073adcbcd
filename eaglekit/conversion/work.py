"""The state that transforms work on. Each either changes it and says why, or says why it was not needed."""

from dataclasses import dataclass, field, replace
from typing import Any

from eaglekit.drafter import Drafter
from eaglekit.engines.reading import Profile
from eaglekit.files.quantized import Quantization
from eaglekit.files.tensors import Tensor
from eaglekit.files.text import Json
from eaglekit.findings import Code, Finding
from eaglekit.recipe.options import Conversion, Serving
from eaglekit.target import Target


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


@dataclass(slots=True)
class TargetChanges:
    fields: Json = field(default_factory=dict)  # of config.json's top level
    text_fields: Json = field(default_factory=dict)  # of the language model's config
    quantization: Quantization | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.fields or self.text_fields or self.quantization or self.tensors)


@dataclass(slots=True)
class Work:
    drafter: Drafter
    target: Target
    profiles: tuple[Profile, ...]
    options: Conversion
    serving: Serving
    target_changes: TargetChanges = field(default_factory=TargetChanges)
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def wants(self, engine: str) -> bool:
        return any(profile.engine == engine for profile in self.profiles)

    def change(self, weights: dict[str, Tensor | None] | None = None, **fields: Any) -> None:
        """Set the drafter's fields and tensors; a tensor of None is dropped."""
        merged = {name: tensor for name, tensor in {**self.drafter.weights, **(weights or {})}.items() if tensor}
        self.drafter = replace(self.drafter, weights=merged, **fields)

    def did(self, transform: str, what: str, why: str) -> None:
        self.steps.append(Step(transform, True, what, why))

    def skipped(self, transform: str, why: str) -> None:
        self.steps.append(Step(transform, False, "not needed", why))

    def require_target_out(self, why: str) -> None:
        if not self.options.target_out:
            raise Refusal(f"{why}.", "Pass --target-out DIR for an overlay of the target with that change.")
