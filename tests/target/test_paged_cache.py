"""The paged cache gives what attention over each whole sequence does, however rows join and leave."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from eaglekit.nn.device import Placement
from eaglekit.nn.kv_cache import KVCache, KVGroup
from eaglekit.nn.paged_cache import PagedCache, gains_from_pages
from tests.support.zoo import CPU

KV_HEADS, KEY_SIZE, VALUE_SIZE, STEPS = 2, 8, 4, 3


def prefilled(sequences):
    """Each is [kv heads, T, keys and values]. What lies past its end must never be seen."""
    padded = (functional.pad(each, (0, 0, 0, 2), value=torch.nan)[None] for each in sequences)
    return KVCache([KVGroup(1, each.shape[2], {0: each.split(KEY_SIZE, -1)}) for each in padded], CPU)


@given(
    shared=st.integers(0, 40),
    group=st.integers(1, 3),
    magnitude=st.sampled_from([1, 100]),
    arrivals=st.lists(
        st.tuples(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.sets(st.integers(0, 5))), max_size=3
    ),
)
def test_each_row_attends_to_its_own_whole_sequence(shared, group, magnitude, arrivals):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    beginning, cache, rows = noise(KV_HEADS, shared, KEY_SIZE + VALUE_SIZE), PagedCache(shared), []
    for lengths, leaving in arrivals:
        cache.release_dropped()
        joining = [torch.cat([beginning, noise(KV_HEADS, length, KEY_SIZE + VALUE_SIZE)], 1) for length in lengths]
        cache.extend(prefilled(joining), [shared + length for length in lengths], room=STEPS * len(arrivals))
        rows += joining
        kept = [row for row in range(len(rows)) if row not in leaving] or [0]
        cache.keep(kept)
        rows = [rows[row] for row in kept]
        for _ in range(STEPS):
            assert cache.lengths == [each.shape[1] for each in rows]
            queries = magnitude * noise(len(rows), KV_HEADS * group, KEY_SIZE)
            new = noise(len(rows), KV_HEADS, KEY_SIZE + VALUE_SIZE)
            found = cache.step().attend(0, queries, *new.split(KEY_SIZE, -1))
            rows = [torch.cat([each, token[:, None]], 1) for each, token in zip(rows, new, strict=True)]
            for each, query, own in zip(rows, queries, found, strict=True):
                expected = functional.scaled_dot_product_attention(
                    query[:, None], *each.split(KEY_SIZE, -1), enable_gqa=True
                )
                torch.testing.assert_close(own, expected[:, 0], atol=1e-5 * magnitude, rtol=0)


@pytest.mark.parametrize(
    ("processor", "device", "dtype", "group", "rows", "gains"),
    [
        ("AVX2", "cpu", torch.float32, 8, 4, True),
        ("AVX512", "cpu", torch.float32, 1, 80, True),
        ("SVE256", "cpu", torch.float32, 1, 80, False),
        ("AVX2", "cuda", torch.float32, 1, 80, False),
        ("AVX2", "cpu", torch.bfloat16, 1, 80, False),
        ("AVX2", "cpu", torch.float32, 16, 80, False),
        ("AVX2", "cpu", torch.float32, 1, 1, False),
    ],
)
def test_pages_are_used_only_where_they_are_faster(monkeypatch, processor, device, dtype, group, rows, gains):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)
    assert gains_from_pages(Placement(torch.device(device), dtype), group=group, rows=rows) == gains
