"""The small files that go with a drafter's weights: a block drafter's mask_embedding.pt, and a list of target ids as
FR-Spec, NeMo Automodel and SGLang keep it."""

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eaglekit.findings import Code, EaglekitError
from eaglekit.io import limits
from eaglekit.io.tensors import Array, Tensor
from eaglekit.io.text import read_text

_NEMO_KEY = "selected_token_ids"
_FORMS = "Give a list of target ids as .pt, .npy, .json, or text with one id on each line."


@dataclass(frozen=True, slots=True)
class MaskFile:
    vector: Tensor
    token: int | None  # None where the tensor is saved alone

    def to_bytes(self) -> bytes:
        import torch

        from eaglekit.io.formats.torch import read_torch

        buffer = io.BytesIO()
        torch.save({"embedding": read_torch(self.vector).clone(), "mask_token_id": self.token}, buffer)
        return buffer.getvalue()


def read_mask_file(path: Path) -> MaskFile:
    from eaglekit.io.formats.torch import plain_vector, unpickle

    stored = unpickle(path)
    values = stored if isinstance(stored, dict) else {"embedding": stored}
    token = values.get("mask_token_id")
    return MaskFile(plain_vector(path, "embedding", values.get("embedding")), token if type(token) is int else None)


def _stored(path: Path) -> Any:
    if path.suffix in (".pt", ".pth", ".bin"):
        from eaglekit.io.formats.torch import unpickle

        stored = unpickle(path)
        return stored.get(_NEMO_KEY) if isinstance(stored, dict) else stored
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    text = read_text(path, limits.CONFIG_BYTES)
    return json.loads(text) if path.suffix == ".json" else [int(word) for word in text.replace(",", " ").split()]


def read_token_list(path: Path) -> Array:
    if not path.is_file():
        raise EaglekitError(Code.BAD_FILE, f"The token list {path} does not exist.", _FORMS)
    not_a_list = EaglekitError(Code.BAD_FILE, f"{path} does not hold a list of token ids.", _FORMS)
    try:
        stored = _stored(path)
        ids = np.asarray(stored.numpy() if hasattr(stored, "numpy") else stored)
    except (EOFError, RuntimeError, TypeError, ValueError) as error:
        raise not_a_list from error
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or not 0 < len(ids) < limits.DIMENSION:
        raise not_a_list
    return ids.astype(np.int64)


def token_list_bytes(ids: Array) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(ids.tolist(), buffer)
    return buffer.getvalue()
