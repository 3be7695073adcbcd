"""What version 0.1.0 stored otherwise, brought to today's form as it is read."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from eaglekit.findings import Code, EaglekitError
from eaglekit.io.fields import Fields
from eaglekit.io.formats.checkpoint import MANIFEST, optional_object
from eaglekit.io.privacy import masked, masked_values
from eaglekit.io.source import Source
from eaglekit.io.tensors import Array, is_finite
from eaglekit.io.text import Json


def migrated_settings(stored: Mapping[str, Any]) -> Json:
    """A trace or a report held the system prompt and the template's values as text. It was made without
    the records' own sampling, and keeps that."""
    options = stored.get("template_options")
    if isinstance(options, dict):
        options = masked_values(options)
    return {
        "request_settings": "ignored",
        **stored,
        "system": masked(stored.get("system")),
        "template_options": options,
    }


def losses_in_manifest(source: Source) -> tuple[str, ...]:
    """A converted drafter noted what it had lost only among its manifest's warnings."""
    warnings: tuple[str, ...] = ()
    with suppress(EaglekitError):  # the manifest is no part of the drafter
        warnings = Fields(optional_object(source, MANIFEST) or {}).texts("warnings")
    return tuple(each.removeprefix(f"{Code.LOSSY} ") for each in warnings if each.startswith(Code.LOSSY))


def damage_by_value(blocks: Iterable[Array], *, is_hidden_states: bool) -> str | None:
    """The earliest traces have no checksums, so only gross damage shows."""
    for block in blocks:
        if not is_finite(block):
            return "holds NaN or infinite values"
        if is_hidden_states and block.size and not block.view(np.uint8).any():
            return "holds only zeros for a layer"
    return None


def files_without_fingerprint(source: Source, files: Iterable[str]) -> list[str]:
    """Those of a target's lesser files that can change the answers, though the earliest traces do not cover them."""
    generation = "generation_config.json"
    covered = [generation] if "eos_token_id" in (optional_object(source, generation) or {}) else []
    return [file for file in files if file not in covered and not file.endswith(".index.json")]
