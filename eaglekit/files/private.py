"""Users' private text goes into traces and reports only as a fingerprint, which still compares equal."""

import re
from collections.abc import Mapping
from typing import Any

from eaglekit.files.text import digest

_FINGERPRINT = re.compile("fingerprint:[0-9a-f]{32}")


def is_switch(value: object) -> bool:
    """Such as `enable_thinking: false`, which holds no text."""
    return value is None or isinstance(value, bool)


def masked(value: Any) -> Any:
    """Masking it again changes nothing, so what an earlier version stored as text can be brought to the same form."""
    if is_switch(value) or (isinstance(value, str) and _FINGERPRINT.fullmatch(value)):
        return value
    return f"fingerprint:{digest(value)}"


def masked_values(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: masked(value) for name, value in options.items()}


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A report's settings as they are published, and as a baseline is compared: without the template's variables."""
    options = settings.get("template_options")
    if options and isinstance(options, dict):
        options = masked(masked_values(options))
    return {**settings, "system": masked(settings.get("system")), "template_options": options}
