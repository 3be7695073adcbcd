"""What tells one head from another, however its model is sharded."""

import hashlib
import re
from contextlib import suppress

from eaglekit.drafters.mtp.head import Head, head_of, may_have_head
from eaglekit.drafters.spec.target import Target
from eaglekit.findings import EaglekitError
from eaglekit.io.text import digest

HEAD_SIGNATURE = "mtp_head"  # its key in a trace's details, and among a report's fingerprints


def head_signature(head: Head) -> str:
    """Of its tensors' shapes, its norms and biases, and the first row of each matrix. One expert stands for all.
    Empty if it is not whole."""
    if head.missing:
        return ""
    tensors = {name: tensor for name, tensor in sorted(head.stored().items()) if tensor.shape and tensor.nbytes}
    sampled = [tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.[1-9]", name)]
    values = b"".join((each.read(0, 1) if len(each.shape) > 1 else each.array()).tobytes() for each in sampled)
    return digest([[tensor.shape for tensor in tensors.values()], hashlib.sha256(values).hexdigest()])


def recorded_signature(target: Target) -> dict[str, str]:
    """For a trace's details. A damaged head does not keep a target from being recorded."""
    with suppress(EaglekitError):
        return {HEAD_SIGNATURE: head_signature(head_of(target))} if may_have_head(target) else {}
    return {HEAD_SIGNATURE: ""}


def head_fingerprint(head: Head) -> str:
    """Of the files that it is read from."""
    return digest([head.model.text.values, list(map(head.source.sha256, head.shards))])
