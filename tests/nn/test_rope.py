"""The two scalings that transformers changes as a sequence grows. We rotate as it does within the trained context."""

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from eaglekit import EaglekitError
from eaglekit.drafters.layers import Rotary
from eaglekit.io.fields import Fields
from eaglekit.nn.rope import Rope, frequencies, read_rope

HEAD_DIM, THETA, TRAINED = 16, 500.0, 64
SHORT = [1 + pair / 16 for pair in range(HEAD_DIM // 2)]
LONG = [1 + pair * 0.75 for pair in range(HEAD_DIM // 2)]
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": SHORT,
    "long_factor": LONG,
    "original_max_position_embeddings": TRAINED,
}


def ours(scaling, context, length):
    rope, _ = read_rope(Fields({"rope_theta": THETA, "rope_scaling": scaling}), context)
    rotation = Rotary(rope, HEAD_DIM)(torch.arange(length), torch.float32)
    return torch.stack([rotation.cos[:, 0], rotation.sin[:, 0]])


def theirs(scaling, context, length):
    parameters = scaling | {"rope_theta": THETA}
    config = transformers.LlamaConfig(head_dim=HEAD_DIM, max_position_embeddings=context, rope_parameters=parameters)
    cos, sin = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(length)[None])
    return torch.cat([cos, sin])[..., : HEAD_DIM // 2]


@pytest.mark.parametrize("factor", [2.0, 4.5])
def test_dynamic(factor):
    scaling = {"rope_type": "dynamic", "factor": factor}
    torch.testing.assert_close(ours(scaling, TRAINED, TRAINED), theirs(scaling, TRAINED, TRAINED), atol=1e-4, rtol=0)


@pytest.mark.parametrize("context", [TRAINED, 4 * TRAINED])
@pytest.mark.parametrize("stated", [{}, {"factor": 8.0}, {"factor": 4.0, "attention_factor": 1.5}], ids=str)
def test_longrope(context, stated):
    rotation = ours(LONGROPE | stated, context, TRAINED)
    torch.testing.assert_close(rotation, theirs(LONGROPE | stated, context, TRAINED), atol=1e-4, rtol=0)
    assert not torch.allclose(rotation, ours(None, context, TRAINED), atol=0.1)


def test_longrope_needs_a_factor_for_each_pair():
    with pytest.raises(EaglekitError, match="long_factor must hold 8 positive numbers"):
        frequencies(Rope(THETA, LONGROPE | {"factor": 4.0, "long_factor": LONG[1:]}), HEAD_DIM)
