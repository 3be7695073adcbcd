"""A layer's own attention in a replay. It runs one request at a time, with all that its queries see side by side."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.nn.mixing import Mix, Seen

_MOST_QUERIES = 256
_PAIRS_AT_ONCE = 1 << 19  # of a query and a key, for each head


@dataclass(frozen=True, slots=True, kw_only=True)
class OwnNodes:
    """The drafts of S slots so far, of which w are new."""

    keys: Tensor  # [S, nodes, kv heads, d]
    values: Tensor
    lineage: Tensor  # [S, w, nodes]
    level: Tensor  # [1]: how far the new ones lie past their slots
    node_levels: Tensor  # [nodes]

    def beside(self, observed: Seen, part: slice) -> Seen:
        """What the new nodes of these slots see, given what the slots themselves do."""
        lineage, slot_indices = self.lineage[part], observed.query_indices
        count, width, _ = lineage.shape
        is_same_slot = torch.eye(count, dtype=torch.bool, device=lineage.device)
        own = (lineage[:, :, None] & is_same_slot[:, None, :, None]).reshape(1, count * width, -1)
        keys, values = (stored[part].flatten(0, 1).transpose(0, 1)[None] for stored in (self.keys, self.values))
        return Seen(
            keys=torch.cat([observed.keys, keys], dim=2),
            values=torch.cat([observed.values, values], dim=2),
            visible=torch.cat([observed.visible.repeat_interleave(width, 1), own], dim=2),
            query_indices=(slot_indices + self.level).repeat_interleave(width, 1),
            key_indices=torch.cat([observed.key_indices, (slot_indices + self.node_levels).view(1, 1, -1)], dim=2),
        )


def mix_by_request(
    batch: ReplayBatch, stores: tuple[Tensor, Tensor], slots: Tensor, queries: Tensor, mix: Mix, own: OwnNodes | None
) -> Tensor:
    """`stores` are the observed keys and values. The slots ascend, and each has the same number of queries."""
    width, results, end = len(queries) // len(slots), [], 0
    for row, count in enumerate(batch.request[slots].bincount().tolist()):
        length, first, end = batch.recordings[row].slot_count, end, end + count
        keys, values = (store[row : row + 1, :, :length] for store in stores)
        key_indices = batch.placement.arange(length).view(1, 1, -1)
        step = max(1, min(_MOST_QUERIES, _PAIRS_AT_ONCE // length) // width)
        for start in range(first, end, step):
            part = slice(start, min(start + step, end))
            indices = batch.index[slots[part]].view(1, -1, 1)
            seen = Seen(
                keys=keys, values=values, visible=key_indices <= indices, query_indices=indices, key_indices=key_indices
            )
            asking = queries[None, part.start * width : part.stop * width]
            results.append(mix(asking, own.beside(seen, part) if own else seen)[0])
    return torch.cat(results)
