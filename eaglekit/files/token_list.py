"""A list of target ids in a file of its own, as FR-Spec, NeMo Automodel and SGLang keep it."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from eaglekit.files import limits
from eaglekit.files.dtypes import Array
from eaglekit.files.text import read_text
from eaglekit.findings import Code, EaglekitError

_NEMO_KEY = "selected_token_ids"
_FORMS = "Give a list of target ids as .pt, .npy, .json, or text with one id on each line."


def _stored(path: Path) -> Any:
    if path.suffix in (".pt", ".pth", ".bin"):
        from eaglekit.files.torch import unpickle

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
