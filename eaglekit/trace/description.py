"""The JSON in a trace's metadata, which describes its tensors."""

from typing import Any

from pydantic import BaseModel, PositiveInt, field_validator

from eaglekit.files import limits
from eaglekit.runner.answers import Answer
from eaglekit.trace.identity import Identity


class StoredTarget(BaseModel):
    name: str
    config: dict[str, Any]
    modelopt: dict[str, Any] | None = None


class PartDescription(BaseModel):
    """All that one batch of an unfinished recording has."""

    requests: list[Answer]

    @field_validator("requests")
    @classmethod
    def _are_possible(cls, answers: list[Answer]) -> list[Answer]:
        for answer in answers:
            if min(answer.prompt_tokens, answer.output_tokens) < 1 or min(answer.conversation, answer.turn) < 0:
                raise ValueError("a request has an impossible number or length")
        return answers


class Description(PartDescription):
    identity: Identity
    boundaries: tuple[int, ...]
    max_k: PositiveInt
    target: StoredTarget
    details: dict[str, Any] = {}

    @field_validator("identity")
    @classmethod
    def _has_possible_settings(cls, identity: Identity) -> Identity:
        settings = identity.settings
        if settings.dtype not in ("float32", "bfloat16", "float16"):
            raise ValueError("its dtype is unknown")
        numbers = (settings.temperature, settings.top_p, settings.top_k, settings.max_new_tokens)
        if settings.seed < 0 or not all(0 <= number < limits.DIMENSION for number in numbers):
            raise ValueError("a setting is out of range")
        return identity
