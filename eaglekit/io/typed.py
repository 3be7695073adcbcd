"""Untrusted JSON as dataclasses, checked against their annotations. pydantic would take longer to start than a small
trace takes to replay."""

import math
from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_hints = cache(get_type_hints)


def _require(condition: bool, place: str, wanted: str) -> None:
    if not condition:
        raise ValueError(f"{place.lstrip('.') or 'it'} is not {wanted}")


def _items(kinds: tuple[Any, ...], values: Any, place: str) -> tuple[Any, ...]:
    _require(isinstance(values, list), place, "a list")
    if kinds[-1] is not Ellipsis:
        _require(len(values) == len(kinds), place, f"a list of {len(kinds)}")
        pairs: Iterable[tuple[Any, Any]] = zip(kinds, values, strict=True)
    elif kinds[0] is str and set(map(type, values)) <= {str}:  # a log has millions of fingerprints
        return tuple(values)
    else:
        pairs = ((kinds[0], value) for value in values)
    return tuple(typed(kind, value, f"{place}.{index}") for index, (kind, value) in enumerate(pairs))


def _record(kind: Any, values: Any, place: str) -> Any:
    """Unknown keys are ignored."""
    _require(isinstance(values, dict), place, "an object")
    stated = {}
    for field in fields(kind):
        if field.name in values:
            stated[field.name] = typed(_hints(kind)[field.name], values[field.name], f"{place}.{field.name}")
        else:
            _require(field.default is not MISSING or field.default_factory is not MISSING, place, "complete")
    return kind(**stated)


def typed(kind: Any, value: Any, place: str = "") -> Any:
    """Raises a ValueError that names the place of what does not fit."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_dataclass(kind):
        return _record(kind, value, place)
    if origin in (UnionType, Union):
        (other,) = set(arguments) - {NoneType}
        return None if value is None else typed(other, value, place)
    if origin is tuple:
        return _items(arguments, value, place)
    if origin is dict:
        _require(isinstance(value, dict), place, "an object")
        return {key: typed(arguments[1], item, f"{place}.{key:.80}") for key, item in value.items()}
    if origin is Literal:
        _require(value in arguments, place, f"one of {arguments}")
    elif kind is float:
        _require(type(value) is float or (type(value) is int and abs(value) < math.ldexp(1, 1023)), place, "a number")
        return float(value)
    elif kind is not Any:
        _require(type(value) is kind, place, f"of type {kind.__name__}")
    return value
