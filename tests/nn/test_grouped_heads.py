"""No pass over a whole sequence asks a GPU for attention that torch would answer with all the scores at once."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from eaglekit import Prompts
from eaglekit.nn.attention import LayerAttention, attend_whole
from eaglekit.nn.patterns import AttentionPattern
from tests.support.simulated_gpu import simulated_gpus
from tests.support.zoo import assert_is_what_transformers_computes, recorded, runtime, write_log


def takes_flash(params):
    """torch's rule, on an H100."""
    return params.query.dtype != torch.float32 and params.query.shape[-1] <= 256


@contextmanager
def attention_on_a_gpu():
    """The shapes of the queries and keys in each call."""
    with mock.patch("torch.backends.cuda.can_use_flash_attention", takes_flash), simulated_gpus() as gpus:
        yield gpus.attention_shapes


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(
    ("dtype", "size", "has_kernel"),
    [(torch.bfloat16, 256, True), (torch.bfloat16, 512, False), (torch.float32, 8, False)],
)
def test_without_a_kernel_the_queries_go_a_few_at_a_time(dtype, size, has_kernel):
    with attention_on_a_gpu() as shapes:
        queries, keys, values = noise(1, 4, 400, size).to("cuda", dtype).split([2, 1, 1], dim=1)
        attend_whole(LayerAttention(0, AttentionPattern()), queries=queries, keys=keys, values=values)
    assert max(asking[1] * asking[2] for asking, _ in shapes) == 2 * (400 if has_kernel else 128)


@pytest.mark.parametrize("answers", ["logged", "generated"])
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_no_pass_in_float32_has_fewer_kv_heads_than_heads(zoo, tmp_path, family, answers):
    model, target = zoo.target(family)
    prompts = Prompts(file=zoo.prompts, limit=1)
    if answers == "logged":
        recorded(target, tmp_path / "own", prompts)
        prompts = Prompts(file=write_log(tmp_path / "log.jsonl", tmp_path / "own"), answers="logged")
    with attention_on_a_gpu() as shapes:
        trace = recorded(target, tmp_path / "t", prompts, runtime=runtime(device="cuda", dtype="float32"))
    assert {asking[1] == keys[1] for asking, keys in shapes if asking[2] > 1} == {True}
    assert_is_what_transformers_computes(trace, model)


@given(
    st.integers(1, 200),
    st.integers(0, 199),
    st.sampled_from([AttentionPattern(), AttentionPattern(window=37), AttentionPattern(chunk=50)]),
)
def test_queries_in_blocks_see_what_they_would_at_once(length, shared, pattern):
    first = shared % length
    queries, keys, values = noise(1, 8, length, 4).split([4, 2, 2], dim=1)
    asking, seen = torch.arange(length)[:, None], torch.arange(length)
    chunk = pattern.chunk or length
    visible = (seen <= asking) & (asking - seen < (pattern.window or length)) & (asking // chunk == seen // chunk)
    expected = functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    found = attend_whole(LayerAttention(0, pattern), queries=queries[:, :, first:], keys=keys, values=values)
    torch.testing.assert_close(found, expected[:, :, first:])
