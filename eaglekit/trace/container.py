"""The safetensors file of a trace, or of a part of one: a description, tensors, their checksums and a seal."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from eaglekit.findings import Code, EaglekitError, listing
from eaglekit.io.checksums import blank_seal, fill_seal
from eaglekit.io.fields import Fields
from eaglekit.io.formats.safetensors import read_safetensors, write_safetensors
from eaglekit.io.local import Folder
from eaglekit.io.source import Source
from eaglekit.io.tensors import Tensor
from eaglekit.io.text import Json, digest, parse_json
from eaglekit.trace.checksums import against, checked, checksums_of, damaged_trace, section_rows

VERSION = 2
_DESCRIPTION = "eaglekit.trace"
_CHECKSUMS = "eaglekit.checksums"  # by tensor, and of the description under its own key
_SEAL = "eaglekit.seal"


def write_container(path: Path, described: Json, tensors: Mapping[str, Tensor], features: Mapping[str, Tensor]) -> None:
    """`features` have checksums of their own, by request."""
    description = json.dumps({"version": VERSION, "checksums": True, **described})
    checksums = {name: checksums_of(tensor) for name, tensor in tensors.items()}
    checksums[_DESCRIPTION] = [digest(json.loads(description))]
    metadata = {_SEAL: blank_seal("trace"), _DESCRIPTION: description, _CHECKSUMS: json.dumps(checksums)}
    # Token ids are as private as their text.
    fill_seal(path, write_safetensors(path, {**tensors, **features}, metadata, mode=0o600))


@dataclass(frozen=True, slots=True)
class Container:
    """One of a version that can be read."""

    name: str
    bytes: int
    version: int
    description: Json
    tensors: Mapping[str, Tensor]  # unchecked
    stated_checksums: object

    def checksums(self) -> Fields:
        """By tensor, once the description is found sound and no tensor lost."""
        parsed = None
        if isinstance(self.stated_checksums, str):
            parsed = parse_json(self.stated_checksums, f"The list of checksums in {self.name}")
        checksums = Fields({"checksums": parsed}, self.name).section("checksums")
        if checksums.texts(_DESCRIPTION) != (digest(self.description),):
            raise damaged_trace(self.name, "its description does not match its checksum")
        if lost := sorted(checksums.values.keys() - self.tensors.keys() - {_DESCRIPTION}):
            raise damaged_trace(self.name, f"it lacks {listing(lost)}")
        return checksums

    def checked_tensors(self) -> dict[str, Tensor]:
        checksums = self.checksums()
        return {
            name: checked(
                tensor, against(checksums.texts(name), tensor, trace=self.name, name=name), section_rows(tensor)
            )
            for name, tensor in self.tensors.items()
        }


def hub_address(place: str | os.PathLike[str]) -> str | None:
    """Also of one that has been through `Path`, which joins its two slashes."""
    on_hub = re.match("hf://?(.*)", os.fspath(place), re.DOTALL)
    return f"hf://{on_hub[1]}" if on_hub else None


def _locate(place: str | os.PathLike[str]) -> tuple[str, Source, str]:
    if address := hub_address(place):
        from eaglekit.io.hub_file import open_hub_file

        return address, *open_hub_file(address)
    path = Path(place)
    if not path.is_file():
        raise EaglekitError(Code.BAD_FILE, f"The trace {path} does not exist.", "Write it with `eaglekit record`.")
    return str(path), Folder(path.parent, (path.name,)), path.name


def open_container(place: str | os.PathLike[str]) -> Container:
    """A path, or an address on the Hub."""
    name, source, file = _locate(place)
    tensors, metadata = read_safetensors(source, file)
    stored = metadata.get(_DESCRIPTION)
    description = parse_json(stored, name) if isinstance(stored, str) else None
    if not isinstance(description, dict):
        raise EaglekitError(Code.BAD_FILE, f"{name} is not a trace.", "Write one with `eaglekit record`.")
    version = Fields(description, name).required_size("version")
    if version > VERSION:
        raise EaglekitError(Code.UNSUPPORTED, f"A newer eaglekit wrote {name} (trace version).", "Upgrade eaglekit.")
    return Container(name, source.size(file), version, description, tensors, metadata.get(_CHECKSUMS))
