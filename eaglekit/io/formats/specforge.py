"""What SpecForge records beside the weights in `training_state.pt`. It saves no config, but says which it read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import STATE_FILE, read_weights, weights_entry
from eaglekit.io.local import file_sha256
from eaglekit.io.privacy import in_hub_cache, is_local
from eaglekit.io.source import Source

PROVENANCE = "specforge_model_provenance"
EMBEDDING_HASH = "specforge_omitted_checkpoint_state_fingerprint"


@dataclass(frozen=True, slots=True)
class Input:
    """A config or a model that a run read. The name is untrusted: a path counts only if the checksum is found there."""

    name: str  # a path on the machine that trained, or a Hub id
    config: Path | None = None  # None for a Hub id
    size: int = 0  # these two are the config's
    sha256: str = ""
    revision: str | None = None

    @property
    def hub_id(self) -> str | None:
        """With its commit, if that is known."""
        if not self.config:
            pinned = f"@{self.revision}" if self.revision else ""
            return None if is_local(self.name + pinned) else self.name + pinned
        cached = in_hub_cache(self.name) if os.path.isabs(self.name) else None
        return "@".join(cached) if cached else None

    @property
    def short_name(self) -> str:
        """For reports, which may be published."""
        return f"{self.hub_id or os.path.basename(self.name):.200}"

    def has_config_at(self, path: Path | None) -> bool:
        if not path or not os.path.isfile(path) or not 0 < path.stat().st_size == self.size <= limits.CONFIG_BYTES:
            return False
        return os.access(path, os.R_OK) and file_sha256(path) == self.sha256


@dataclass(frozen=True, slots=True)
class Record:
    state: Fields  # everything beside the weights
    provenance: Fields  # empty if it has none
    draft_config: Input | None  # None if the run was given none
    target: Input | None

    @property
    def local_target(self) -> str | None:
        """Its folder, if that is still as the run found it."""
        return self.target.name if self.target and self.target.has_config_at(self.target.config) else None

    @property
    def target_name(self) -> str | None:
        return self.local_target or (self.target.hub_id if self.target else None)


def _damaged(state: Fields, key: str) -> EaglekitError:
    return EaglekitError(
        Code.BAD_FILE, f"In {state.name}, {key} is not as SpecForge writes it.", "Give the file as it was saved."
    )


def _read_input(provenance: Fields, key: str, revision_key: str) -> Input | None:
    """Each of its formats ends the entry of a hashed file with a name, a size and a checksum."""
    match provenance.values.get(key):
        case None:
            return None
        case ["reference", str(name)]:
            return Input(name, revision=provenance.text(revision_key))
        case [str(kind), str(name), [*entries]] if kind.startswith("directory"):
            config = Path(name, "config.json")
        case [str(kind), str(name), entry] if kind.startswith("file"):
            config, entries = Path(name), [entry]
        case _:
            raise _damaged(provenance, provenance.prefix + key)
    for entry in entries:
        match entry:
            case [*_, "" | "config.json", int(size), str(sha256)]:
                return Input(name, config, size, sha256)
    return Input(name, config)


def read_record(metadata: Mapping[str, Any], name: str) -> Record:
    state = Fields(metadata, name)
    try:
        provenance = Fields(dict(metadata.get(PROVENANCE) or ()), name, f"{PROVENANCE}.")
    except (TypeError, ValueError) as error:
        raise _damaged(state, PROVENANCE) from error
    return Record(
        state,
        provenance,
        _read_input(provenance, "draft_config", "draft_revision"),
        _read_input(provenance, "target_model", "target_revision"),
    )


def record_in(source: Source) -> Record | None:
    if weights_entry(source) != STATE_FILE:
        return None
    return read_record(read_weights(source, [STATE_FILE]).metadata, f"{source.name}/{STATE_FILE}")
