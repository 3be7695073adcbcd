"""Our own stored formats, read through pydantic. Other programs' configs are read through `Fields`."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from eaglekit.findings import Code, EaglekitError

Record = TypeVar("Record", bound=BaseModel)


def read_record(kind: type[Record], values: object, *, name: str, fix: str) -> Record:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise EaglekitError(Code.BAD_FILE, f"{name} is damaged: {field}: {problem['msg']}.", fix) from error
