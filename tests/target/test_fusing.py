"""A module is fused only if its fused form computes the same."""

import pytest

from eaglekit import Prompts
from tests.support import targets
from tests.support.sessions import session_of
from tests.support.zoo import assert_is_what_transformers_computes, recorded

ALL, NONE = [True] * targets.LAYERS, [False] * targets.LAYERS


def fused(target):
    """By layer, for attention and the MLP; and the count of norms."""
    modules = [layer.module for layer in session_of(target).model.layers]
    norms = [each for layer in modules for each in layer.modules() if "Norm" in type(each).__name__]
    return (
        [hasattr(layer.self_attn, "qkv_proj") and "forward" in vars(layer.self_attn) for layer in modules],
        [hasattr(layer.mlp, "gate_up_proj") and "forward" in vars(layer.mlp) for layer in modules],
        sum("forward" in vars(norm) for norm in norms) / len(norms),
    )


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma3"])
def test_the_usual_families_are_fused_throughout(zoo, family):
    assert fused(zoo.target(family)[1]) == (ALL, ALL, 1)


@pytest.mark.parametrize(
    ("model_type", "options", "attention"),
    [
        ("smollm3", {"no_rope_layers": [1, 0] * 4}, [True, False] * 4),  # every other layer does not rotate
        ("olmo", {"clip_qkv": 5.0}, NONE),
        ("olmo2", {}, NONE),  # it norms all heads together
        ("cohere", {}, NONE),  # it rotates adjacent pairs
        ("granite", {"attention_multiplier": 0.2, "residual_multiplier": 0.5}, ALL),
        ("llama", {"attention_bias": True, "mlp_bias": True}, ALL),
    ],
)
def test_look_alikes_keep_their_own_results(zoo, tmp_path, monkeypatch, model_type, options, attention):
    monkeypatch.setitem(targets.FAMILIES, "look-alike", (model_type, options))
    model = targets.make_target("look-alike", tmp_path / "target")
    assert fused(tmp_path / "target")[0] == attention
    trace = recorded(tmp_path / "target", tmp_path / "trace", Prompts(file=zoo.prompts, limit=2))
    assert_is_what_transformers_computes(trace, model)
