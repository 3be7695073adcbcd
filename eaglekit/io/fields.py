"""Typed access to untrusted JSON: other programs' configs through `Fields`, and our own formats through pydantic."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits

Record = TypeVar("Record")


def _whole(value: object) -> bool:
    if isinstance(value, float):
        return value.is_integer() and abs(value) < limits.DIMENSION
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < limits.DIMENSION


def _real(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30 and math.isfinite(value)


@dataclass(frozen=True, slots=True)
class Fields:
    """Each getter returns None for an absent or null field, and refuses a value of another type."""

    values: Mapping[str, Any]
    name: str = "config.json"
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _get(self, key: str, fits: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(key)
        if value is not None and not fits(value):
            raise EaglekitError(
                Code.BAD_FILE,
                f"In {self.name}, {self.prefix}{key} is {value!r:.80}, but must be {wanted}.",
                "Correct that field.",
            )
        return value

    def size(self, key: str, most: int = limits.DIMENSION) -> int | None:
        value = self._get(key, lambda value: _whole(value) and 0 < value <= most, f"a whole number from 1 to {most}")
        return None if value is None else int(value)

    def integer(self, key: str) -> int | None:
        value = self._get(key, _whole, "a whole number")
        return None if value is None else int(value)

    def positive(self, key: str) -> float | None:
        value = self._get(key, lambda value: _real(value) and value > 0, "a number above 0")
        return None if value is None else float(value)

    def number(self, key: str) -> float | None:
        value = self._get(key, _real, "a number")
        return None if value is None else float(value)

    def flag(self, key: str) -> bool | None:
        value = self._get(key, lambda value: isinstance(value, int) and value in (0, 1), "true or false")
        return None if value is None else bool(value)

    def text(self, key: str) -> str | None:
        value: str | None = self._get(key, lambda value: isinstance(value, str), "text")
        return value

    def _list(self, key: str, fits: Callable[[Any], bool], wanted: str) -> list[Any]:
        value = self._get(key, lambda value: isinstance(value, list | tuple) and all(map(fits, value)), wanted)
        return list(value or ())

    def integers(self, key: str) -> tuple[int, ...]:
        return tuple(int(value) for value in self._list(key, _whole, "a list of whole numbers"))

    def numbers(self, key: str) -> tuple[float, ...]:
        return tuple(float(value) for value in self._list(key, _real, "a list of numbers"))

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(self._list(key, lambda value: isinstance(value, str), "a list of text"))

    def section(self, key: str) -> "Fields":
        values = self._get(key, lambda value: isinstance(value, dict), "an object")
        return Fields(values or {}, self.name, f"{self.prefix}{key}.")

    def locate(self, path: str) -> tuple["Fields", str]:
        """For a path such as `eagle_config.layer_ids`, the section that holds the field, and its key there."""
        *sections, key = path.split(".")
        home = self
        for name in sections:
            home = home.section(name)
        return home, key

    def first_stated(self, paths: Iterable[str]) -> tuple["Fields", str]:
        """What `locate` gives for the first of these paths that has a value, or else for a field that is absent."""
        places = (self.locate(path) for path in paths)
        return next(((home, key) for home, key in places if home.values.get(key) is not None), (Fields({}), ""))

    def with_values(self, values: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **values}, self.name, self.prefix)

    def missing(self, key: str) -> EaglekitError:
        return EaglekitError(Code.BAD_FILE, f"{self.name} does not state {self.prefix}{key}.", "Add that field.")

    def required_size(self, key: str, most: int = limits.DIMENSION) -> int:
        value = self.size(key, most)
        if value is None:
            raise self.missing(key)
        return value


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def read_record(kind: type[Record], values: object, *, name: str, fix: str) -> Record:
    from pydantic import ValidationError

    try:
        record: Record = _adapter(cast(Any, kind)).validate_python(values)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        why = f"{field}: {problem['msg']}" if field else problem["msg"]
        raise EaglekitError(Code.BAD_FILE, f"{name} is damaged: {why}.", fix) from error
    return record
