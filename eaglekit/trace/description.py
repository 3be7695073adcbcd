"""The JSON in a trace's metadata, which describes its tensors."""

import math
from typing import Any

from pydantic import BaseModel, PositiveInt, field_validator

from eaglekit.files import limits
from eaglekit.runner.answers import Answer
from eaglekit.trace.identity import Identity


class StoredAdapter(BaseModel):
    base: str
    rank: PositiveInt


class StoredTarget(BaseModel):
    name: str
    config: dict[str, Any]
    modelopt: dict[str, Any] | None = None
    adapter: StoredAdapter | None = None


class PartDescription(BaseModel):
    """All that one batch of an unfinished recording has."""

    requests: list[Answer]

    @field_validator("requests")
    @classmethod
    def _are_possible(cls, answers: list[Answer]) -> list[Answer]:
        for answer in answers:
            if min(answer.prompt_tokens, answer.output_tokens) < 1 or min(answer.conversation, answer.turn) < 0:
                raise ValueError("a request has an impossible number or length")
            if (answer.known_tokens or math.inf) < answer.output_tokens or (answer.fit and answer.fit.tokens < 1):
                raise ValueError("a logged answer has an impossible length")
        return answers


class Description(PartDescription):
    identity: Identity
    boundaries: tuple[int, ...]
    max_k: PositiveInt
    target: StoredTarget
    skipped: tuple[tuple[int, int], ...] = ()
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
