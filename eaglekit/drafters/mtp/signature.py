"""What tells one head from another, however its model is sharded."""

import hashlib
from contextlib import suppress

from eaglekit.drafters.mtp.head import Head, head_of, may_have_head
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import EaglekitError
from eaglekit.io.text import digest

HEAD_SIGNATURE = "mtp_head"  # its key in a trace's details, and among a report's fingerprints


def head_signature(head: Head) -> str:
    """Of the shapes of its matrices, and the first rows of those that are not experts'. Empty if it is not whole."""
    if head.missing:
        return ""
    matrices = {name: tensor for name, tensor in sorted(head.stored().items()) if len(tensor.shape) > 1}
    rows = [tensor.read(0, 1).tobytes() for name, tensor in matrices.items() if "experts" not in name and tensor.rows]
    return digest([[tensor.shape for tensor in matrices.values()], hashlib.sha256(b"".join(rows)).hexdigest()])


def recorded_signature(target: Target) -> dict[str, str]:
    """For a trace's details. A damaged head does not keep a target from being recorded."""
    with suppress(EaglekitError):
        return {HEAD_SIGNATURE: head_signature(head_of(target))} if may_have_head(target) else {}
    return {HEAD_SIGNATURE: ""}


def head_fingerprint(head: Head) -> str:
    """Of the files that it is read from."""
    return digest([head.model.text.values, list(map(head.source.sha256, head.shards))])
