"""A large tensor is written by a second thread."""

import errno
import io

import numpy as np
import pytest

from eaglekit import EaglekitError
from eaglekit.io.checksums import Checksum
from eaglekit.io.formats.safetensors import stream_tensor
from eaglekit.io.tensors import from_array


@pytest.fixture
def values(monkeypatch):
    """Ten blocks."""
    monkeypatch.setattr("eaglekit.io.tensors._BLOCK_BYTES", 400)
    monkeypatch.setattr("eaglekit.io.formats.safetensors._FLUSH_BYTES", 1000)
    return np.arange(1000, dtype=np.float32)


def test_its_bytes_and_checksum_keep_their_order(values, tmp_path):
    checksum = Checksum()
    with (tmp_path / "out").open("wb") as file:
        stream_tensor(file, "weight", from_array(values), checksum)
    assert (tmp_path / "out").read_bytes() == values.tobytes()
    assert checksum.digest() == Checksum(values.tobytes()).digest()


@pytest.mark.parametrize("failing", [0, 9])
def test_no_failed_write_is_missed(values, failing):
    class Filling(io.BytesIO):
        def write(self, data):
            if bytes(data[:4]) == values[100 * failing].tobytes():
                raise OSError(errno.ENOSPC, "No space")
            return super().write(data)

    with pytest.raises(OSError, match="No space"):
        stream_tensor(Filling(), "weight", from_array(values), Checksum())


def test_its_last_block_is_checked(values):
    values[-1] = np.inf
    with pytest.raises(EaglekitError, match="NaN or infinite"):
        stream_tensor(io.BytesIO(), "weight", from_array(values), Checksum())
