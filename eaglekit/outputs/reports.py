"""Write a report to a file, with the seal by which a later run knows that it may replace it."""

import json

from eaglekit.files.atomic import is_stream, write_file
from eaglekit.files.checksums import blank_seal, sealed
from eaglekit.outputs.access import Output, refuse_loss

# Where each format can hold a seal that its readers ignore.
_COMMENTS = {"text": "{}\n", "markdown": "\n[//]: # ({})\n", "junit": "<!-- {} -->\n", "html": "<!-- {} -->\n"}


def _with_seal(text: str, format: str, seal: str) -> str:
    if format in _COMMENTS:
        return sealed(text + _COMMENTS[format].format(seal))
    entry = {"properties": {"checksum": seal}} if format == "sarif" else {"checksum": seal}
    return sealed(json.dumps(json.loads(text) | entry, indent=2) + "\n")


def write_report(output: Output, text: str, format: str) -> None:
    path = output.path
    if not is_stream(path):
        refuse_loss(output)  # again: the run may have taken hours
        text = _with_seal(text, format, blank_seal(output.kind))
    write_file(path, text.encode())
