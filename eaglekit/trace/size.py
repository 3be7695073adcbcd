"""The size of a trace, before it is recorded."""

from collections.abc import Iterable, Sequence

import numpy as np

from eaglekit.drafters.spec.target import Target
from eaglekit.io.tensors import BY_NAME, DTYPES
from eaglekit.trace import int8
from eaglekit.trace.beginnings import Beginnings

_HEADER_BYTES = 4096
_REQUEST_BYTES = 140  # its line of the index, its fingerprint and its lookahead
_CHECKSUM_BYTES = 8
_TOKEN_BYTES = 4


def trace_bytes(
    target: Target,
    requests: Iterable[tuple[Sequence[int], int]],
    *,
    layer_count: int,
    dtype: str,
    features: str,
    with_tables: bool,
) -> int:
    """Each request is the token ids that it is known to begin with, and the length of its prompt and answer together.
    Give no ids for one that shares nothing. The tables are the embedding and the LM head."""
    size = target.hidden_size
    slot_bytes = int8.slot_bytes(size) if features == "int8" else size * DTYPES[BY_NAME[dtype]].itemsize
    tables = {target.vocab_weight("embedding"), target.vocab_weight("head")} if with_tables else set()
    total = _HEADER_BYTES + sum(table.nbytes for table in tables if table)
    beginnings = Beginnings()
    for tokens, length in sorted((np.array(ids[: length - 2], np.int32).tobytes(), length) for ids, length in requests):
        shared = beginnings.common(tokens)
        beginnings.add(0, tokens, shared)
        total += layer_count * ((length - 2 - shared) * slot_bytes + _CHECKSUM_BYTES)
        total += _REQUEST_BYTES + length * _TOKEN_BYTES
    return total
