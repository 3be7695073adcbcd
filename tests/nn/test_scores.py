"""Attention that is written by hand keeps its scores in float32, as fused kernels do.

Each case attends in bfloat16 and in float32 with the same inputs, whose scores are near 40. Rounding those would move a
weight by up to 13%.
"""

from types import SimpleNamespace

import pytest
import torch

from eaglekit.drafters.proposer import Nodes
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.measure.replay.cache import ObservedKeys, ReplayCache
from eaglekit.nn.attention import LayerAttention, attend, attend_whole
from eaglekit.nn.device import Placement
from eaglekit.nn.kv_cache import new_kv_cache
from eaglekit.nn.patterns import AttentionPattern
from eaglekit.target.mtp.attention import Drafting, HeadAttention
from eaglekit.trace.format import read_trace

SIZE = 48  # its root is no power of two, so a scaled query would be rounded too
PATTERN = AttentionPattern()


def heads(count, dtype):
    """Queries, keys and values."""
    noise = torch.randn(count, 8, SIZE, generator=torch.Generator().manual_seed(count))
    queries, keys, values = noise.split([4, 2, 2], dim=1)
    return [each.bfloat16().to(dtype) for each in (2.4 + queries / 2, 2.4 + keys / 2, values)]


def observed(trace, placement):
    batch = ReplayBatch(trace.recordings[:2], trace.layer_ids, placement)
    keys = ObservedKeys(SimpleNamespace(patterns=[PATTERN], uses_mrope=False), batch, None)
    keys.store(0, *heads(len(batch.index), placement.dtype)[1:])
    return ReplayCache(keys, batch.round_slots), batch.round_slots


def chain(trace, placement):
    cache, slots = observed(trace, placement)
    return cache.extend(1, Nodes(slots[:, None])).attend(0, *heads(len(slots), placement.dtype))


def tree(trace, placement):
    cache, slots = observed(trace, placement)
    nodes = Nodes(slots[:, None].expand(-1, 3), lineage=torch.eye(3, dtype=torch.bool).expand(len(slots), 3, 3))
    return cache.extend(1, nodes).attend(0, *heads(3 * len(slots), placement.dtype))


def block(trace, placement):
    cache, slots = observed(trace, placement)
    return cache.block(8)[1].attend(0, *heads(8 * len(slots), placement.dtype))


def mtp_head_with_sinks(trace, placement):
    cache, slots = observed(trace, placement)
    head = HeadAttention(SimpleNamespace(config=None), 0, shares_indices=False)
    head.drafting = Drafting(cache.extend(1, Nodes(slots[:, None])), 1)
    return head.attend(*heads(len(slots), placement.dtype), {"s_aux": torch.full((4,), 40.0)})


def cached_with_sinks(_, placement):
    queries, keys, values = heads(40, placement.dtype)
    segments = new_kv_cache([40], 1, placement).causal(torch.arange(40)[None], [40])
    how = LayerAttention(0, PATTERN, sinks=torch.full((4,), 40.0))
    return attend(segments, how, queries=queries, keys=keys, values=values)


def whole_with_a_cap(_, placement):
    queries, keys, values = (each.transpose(0, 1)[None] for each in heads(40, placement.dtype))
    return attend_whole(LayerAttention(0, PATTERN, softcap=200), queries=queries, keys=keys, values=values)


@pytest.mark.parametrize("case", [chain, tree, block, mtp_head_with_sinks, cached_with_sinks, whole_with_a_cap])
def test_bfloat16_rounds_only_the_weights_and_the_result(zoo, case):
    trace = read_trace(zoo.trace())
    found, exact = (case(trace, Placement(torch.device("cpu"), dtype)) for dtype in (torch.bfloat16, torch.float32))
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() < 2**-8 * exact.norm()
