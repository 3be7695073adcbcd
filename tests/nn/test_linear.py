"""oneDNN gives what a plain multiply gives. The tiny models of the other tests are too small to go through it."""

import pytest
import torch

from eaglekit import Prompts
from eaglekit.nn import linear
from eaglekit.nn.linear import PackedLinear
from tests.support.zoo import (
    STREAMED,
    assert_is_what_transformers_computes,
    assert_live_equals_replay,
    assert_mixed,
    counters,
    oracle_counters,
    recorded,
    runtime,
)

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a torch with oneDNN")


@pytest.fixture
def every_size(monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_WEIGHTS", 1)


@pytest.mark.parametrize("reorder", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("shape", "uses_onednn"), [((64, 32), False), ((192, 576), True)])
def test_large_and_small_weights(shape, uses_onednn, has_bias, reorder):
    torch.manual_seed(0)
    weight = torch.randn(shape)
    bias = torch.randn(shape[0]) if has_bias else None
    inputs = torch.randn(2, 5, shape[1]).transpose(0, 1)
    linear = PackedLinear(weight, bias, reorder=reorder)
    assert linear.uses_onednn == uses_onednn
    torch.testing.assert_close(linear(inputs), torch.nn.functional.linear(inputs, weight, bias), atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["eagle1", "eagle3", "dflash"])
def test_counters(zoo, every_size, variant):
    pair = zoo.pair("llama", variant)
    report = assert_live_equals_replay(zoo, pair, k=3)
    assert_mixed(report.acceptance)
    assert counters(report) == oracle_counters(pair)


@pytest.mark.parametrize("family", ["qwen2", "qwen3-moe"])
@pytest.mark.parametrize("placing", [runtime(), STREAMED], ids=["held", "streamed"])
def test_a_targets_hidden_states(zoo, tmp_path, every_size, family, placing):
    model, target = zoo.target(family)
    trace = recorded(target, tmp_path / "trace", Prompts(file=zoo.prompts, limit=2), runtime=placing)
    assert_is_what_transformers_computes(trace, model)
