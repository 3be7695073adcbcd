"""Rotary position embeddings: the canonical description, and the frequencies that it means.

They are computed here, not by transformers: `check` compares rotations without loading torch. Dynamic NTK and LongRoPE
change once a sequence outgrows the trained context; here they are what they are within it.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.tensors import Array

DEFAULT_THETA = 10000.0
LLAMA3_SCALING = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@dataclass(frozen=True, slots=True)
class Rope:
    """Half-split rotation. `scaling` has transformers' keys, with `rope_type`; None is plain."""

    theta: float = DEFAULT_THETA
    scaling: Mapping[str, Any] | None = None
    partial: float = 1.0
    sections: tuple[int, ...] = ()  # frequencies for each axis of multimodal positions
    interleaved_sections: bool = False

    @property
    def kind(self) -> str:
        return str(self.scaling["rope_type"]) if self.scaling else "default"

    def __str__(self) -> str:
        parts = [f"base {self.theta:.10g}"]
        if self.scaling:
            parts.append(f"scaling {json.dumps(self.scaling, sort_keys=True):.200}")
        if self.partial != 1:
            parts.append(f"rotated share {self.partial:g}")
        if self.sections:
            parts.append(f"multimodal positions (mrope_section {list(self.sections)})")
        return ", ".join(parts)


def _required(scaling: Fields, key: str) -> float:
    value = scaling.positive(key)
    if value is None:
        raise scaling.missing(key)
    return value


def _linear(plain: Array, _: float, scaling: Fields) -> tuple[Array, float]:
    return plain / _required(scaling, "factor"), 1.0


def _unscaled(plain: Array, _theta: float, _scaling: Fields) -> tuple[Array, float]:
    return plain, 1.0


def _dynamic(plain: Array, _: float, scaling: Fields) -> tuple[Array, float]:
    _required(scaling, "factor")
    return plain, 1.0


def yarn_gain(factor: float, rate: float = 1) -> float:
    return 1 + 0.1 * rate * math.log(max(factor, 1))


def longrope_gain(factor: float, trained: float) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))


def _llama3(plain: Array, _: float, scaling: Fields) -> tuple[Array, float]:
    low, high = _required(scaling, "low_freq_factor"), _required(scaling, "high_freq_factor")
    turns = plain * _required(scaling, "original_max_position_embeddings") / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return plain * (kept + (1 - kept) / _required(scaling, "factor")), 1.0


def _yarn(plain: Array, theta: float, scaling: Fields) -> tuple[Array, float]:
    factor, trained = _required(scaling, "factor"), _required(scaling, "original_max_position_embeddings")

    def pair_with(turns: float) -> float:
        return len(plain) * math.log(trained / (2 * math.pi * turns)) / (math.log(theta) or 1)

    low = pair_with(scaling.positive("beta_fast") or 32)
    high = pair_with(scaling.positive("beta_slow") or 1)
    if scaling.flag("truncate") is not False:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    rate = abs(scaling.number("mscale") or 0)
    overall = abs(scaling.number("mscale_all_dim") or 0)
    gain = yarn_gain(factor, rate) / yarn_gain(factor, overall) if rate and overall else yarn_gain(factor)
    return plain * (1 - slowed + slowed / factor), scaling.positive("attention_factor") or gain


def _longrope(plain: Array, _: float, scaling: Fields) -> tuple[Array, float]:
    factor, trained = scaling.positive("factor") or 1, _required(scaling, "original_max_position_embeddings")
    for key in ("short_factor", "long_factor"):
        if len(scaling.numbers(key)) != len(plain) or min(scaling.numbers(key)) <= 0:
            message = f"RoPE's {key} must hold {len(plain)} positive numbers."
            raise EaglekitError(Code.BAD_FILE, message, "Correct it.")
    gain = scaling.positive("attention_factor") or longrope_gain(factor, trained)
    return plain / np.array(scaling.numbers("short_factor")), gain


_SCALINGS: dict[str, Callable[[Array, float, Fields], tuple[Array, float]]] = {
    "default": _unscaled,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def frequencies(rope: Rope, head_dim: int) -> tuple[Array, float]:
    """Radians per position for each rotated pair, and the factor on cosine and sine."""
    if rope.kind not in _SCALINGS:
        raise EaglekitError(
            Code.UNSUPPORTED, f"RoPE scaling {rope.kind!r} is not supported.", f"Known: {', '.join(_SCALINGS)}."
        )
    size = int(head_dim * rope.partial)
    if size % 2 or not 0 < size <= min(head_dim, 1 << 16):
        raise EaglekitError(
            Code.BAD_FILE,
            f"RoPE cannot rotate {size} of a head's {head_dim} dimensions.",
            "Check head_dim, num_attention_heads and partial_rotary_factor.",
        )
    plain = rope.theta ** -(np.arange(0, size, 2) / size)
    return _SCALINGS[rope.kind](plain, rope.theta, Fields(rope.scaling or {}, "The config", "rope_scaling."))


def same_rotation(first: Rope, second: Rope, head_dim: int) -> bool:
    """Whether two spellings turn every pair alike, to float32's precision."""
    ours, our_gain = frequencies(first, head_dim)
    theirs, their_gain = frequencies(second, head_dim)
    return (
        (first.sections, first.interleaved_sections) == (second.sections, second.interleaved_sections)
        and ours.shape == theirs.shape
        and np.allclose([our_gain, *ours], [their_gain, *theirs], rtol=1e-5, atol=0)
    )


def read_scaling(stated: Fields, context: int) -> dict[str, Any] | None:
    """Scaling made independent of the context length, so that raising the context leaves it alone."""
    kind = stated.text("rope_type") or stated.text("type") or "default"
    if kind in ("default", "mrope"):
        return None
    others = ("type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    scaling = {key: value for key, value in stated.values.items() if key not in others and value is not None}
    if kind in ("yarn", "longrope", "llama3"):
        trained = stated.size("original_max_position_embeddings") or context
        scaling["original_max_position_embeddings"] = trained
        scaling.setdefault("factor", context / trained)
    return scaling | {"rope_type": kind}


def read_rope(config: Fields, context: int, theta: float = DEFAULT_THETA, *, modern: bool = True) -> tuple[Rope, bool]:
    """RoPE as transformers 5 reads it, or without `modern` as version 4 does; and whether the base was stated."""
    older = config.section("rope_scaling")
    inner = older if older.values or not modern else config.section("rope_parameters")
    if inner.values.get("full_attention"):
        inner = inner.section("full_attention")
    if trained := config.size("original_max_position_embeddings"):
        inner = inner.with_values({"original_max_position_embeddings": trained})
    homes = (inner, config) if modern else (config,)
    stated = next(filter(None, (home.positive("rope_theta") for home in homes)), None)
    partial = next(filter(None, (home.positive("partial_rotary_factor") for home in homes)), 1.0)
    sections, interleaved = inner.integers("mrope_section"), bool(inner.flag("mrope_interleaved"))
    return Rope(stated or theta, read_scaling(inner, context), partial, sections, interleaved), stated is not None


def rope_fields(rope: Rope) -> dict[str, Any]:
    """Both of transformers' spellings, agreeing."""
    inner: dict[str, Any] = dict(rope.scaling or {"rope_type": "default"})
    if rope.sections:
        inner["mrope_section"] = list(rope.sections)
        if rope.interleaved_sections:
            inner["mrope_interleaved"] = True
    partial = {"partial_rotary_factor": rope.partial} if rope.partial != 1 else {}
    return {
        "rope_theta": rope.theta,
        "rope_scaling": inner if rope.scaling or rope.sections else None,
        "rope_parameters": {**inner, **partial, "rope_theta": rope.theta},
        **partial,
    }
