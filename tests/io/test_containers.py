"""Our readers and writers of tensors agree with the libraries'."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from eaglekit.io.formats.safetensors import read_safetensors, write_safetensors
from eaglekit.io.formats.torch import from_torch, to_torch
from eaglekit.io.local import open_folder
from eaglekit.io.tensors import DTYPES, NAMES, cast, floats, is_finite


@given(
    st.lists(
        st.tuples(st.sampled_from(["F32", "BF16", "I64", "BOOL", "F8_E4M3"]), st.lists(st.integers(0, 4), max_size=3)),
        max_size=4,
    )
)
def test_safetensors_round_trip_through_the_library(tmp_path, entries):
    tensors = {
        f"é{i}": (3 * torch.rand(shape)).to(getattr(torch, NAMES[code])) for i, (code, shape) in enumerate(entries)
    }
    (path := tmp_path / "round.safetensors").unlink(missing_ok=True)
    write_safetensors(path, {name: from_torch(tensor) for name, tensor in tensors.items()})
    theirs, ours = load_file(path), read_safetensors(open_folder(tmp_path), path.name)[0]
    for name, tensor in tensors.items():
        assert torch.equal(theirs[name].float(), tensor.float())
        assert torch.equal(to_torch(ours[name]).float(), tensor.float())


def test_narrow_floats_agree_with_torch_on_every_bit_pattern():
    bits = np.arange(1 << 16, dtype=np.uint16)
    for code in ("BF16", "F16"):
        values = torch.from_numpy(bits.view(np.int16)).view(getattr(torch, NAMES[code])).float().numpy()
        np.testing.assert_array_equal(floats(bits.view(DTYPES[code])), values)
        finite = np.isfinite(values)
        assert is_finite(bits[finite].view(DTYPES[code]))
        assert not any(is_finite(bits[i : i + 1].view(DTYPES[code])) for i in np.flatnonzero(~finite))
    wide = np.random.default_rng(0).integers(0, 1 << 32, 200_000, np.uint32)
    wide[::2] &= 0xFFFF8000  # exact ties
    wide = wide.view(np.float32)
    np.testing.assert_array_equal(floats(cast(wide, "BF16")), torch.from_numpy(wide).bfloat16().float().numpy())
