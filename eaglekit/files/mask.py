"""mask_embedding.pt: a block drafter's own embedding for its mask token."""

import io
from dataclasses import dataclass
from pathlib import Path

from eaglekit.files.tensors import Tensor


@dataclass(frozen=True, slots=True)
class MaskFile:
    vector: Tensor
    token: int | None  # None where the tensor is saved alone

    def to_bytes(self) -> bytes:
        import torch

        from eaglekit.files.torch import read_torch

        buffer = io.BytesIO()
        torch.save({"embedding": read_torch(self.vector).clone(), "mask_token_id": self.token}, buffer)
        return buffer.getvalue()


def read_mask_file(path: Path) -> MaskFile:
    from eaglekit.files.torch import plain_vector, unpickle

    stored = unpickle(path)
    values = stored if isinstance(stored, dict) else {"embedding": stored}
    token = values.get("mask_token_id")
    return MaskFile(plain_vector(path, "embedding", values.get("embedding")), token if type(token) is int else None)
