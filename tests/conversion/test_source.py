"""`check --source` names what a converter changed, and `--set` against the files is reported as lossy."""

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, Overrides
from tests.support.drafters import random_drafter, save
from tests.support.faults import V_PROJ, broken
from tests.support.zoo import codes, finding


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("eagle3", {"layout": "speculators"}),
        ("eagle3", {"engines": ("llamacpp",)}),
        ("eagle3", {"dtype": "bfloat16"}),
        ("attention-bias", {"kv_heads": 4}),
        ("shared-head", {"embeddings": "copy"}),
        ("yarn", {"engines": ("vllm@0.11", "sglang")}),
        ("eagle1", {"engines": ("sglang",)}),
        ("eagle1-qwen2", {}),
    ],
    ids=str,
)
def test_our_own_conversions_compute_what_their_source_does(target, tmp_path, variant, options):
    source = save(tmp_path / "a", *random_drafter(variant))
    assert eaglekit.convert(source, tmp_path / "b", target, options=Conversion(**options)).passed
    assert finding(eaglekit.check(tmp_path / "b", target, source=source), Code.SOURCE_DIFFERS).severity == "info"


def reversed_map(weights):
    rows = torch.arange(len(weights["d2t"]))
    return {"d2t": (weights["d2t"] + rows).flip(0) - rows}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"fields": {"rope_theta": 10000.0}}, "RoPE is base 10000"),
        ({"fields": {"norm_before_residual": True}}, "norm_before_residual is true"),
        ({"fields": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}, "taps is [1, 3, 4]"),
        ({"fields": {"rms_norm_eps": 1e-6}}, "rms_norm_eps is 1e-06"),
        ({"fields": {"sliding_window": 3, "layer_types": ["sliding_attention"]}}, "sliding_window"),
        ({"change": lambda weights: {V_PROJ: weights[V_PROJ].flip(0)}}, V_PROJ),
        ({"change": reversed_map}, "lm_head.weight"),
        ({"change": lambda _: {"embed_tokens.weight": torch.ones(64, 32)}}, "The source has no embed_tokens.weight"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_is_named(cli, target, tmp_path, change, named):
    result = cli("check", broken(tmp_path / "b", **change), "--target", target, "--source", broken(tmp_path / "a"))
    assert (result.code, named in result.out) == (1, True), result.text


def test_a_source_that_is_itself_broken(cli, target, tmp_path):
    source = broken(tmp_path / "a", drop=[V_PROJ])
    result = cli("check", broken(tmp_path / "b"), "--target", target, "--source", source)
    assert (result.code, "cannot be compared" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("variant", "overrides", "is_lossy"),
    [
        ("norm-before-residual", {"norm_before_residual": False}, True),
        ("norm-before-residual", {"norm_before_residual": True}, False),
        ("eagle3", {"norm_before_residual": True}, False),  # the files do not say
        ("other-taps", {"taps": (2, 4, 5)}, True),
        ("eagle3", {"taps": (1, 3, 7)}, False),
        ("eagle3", {"rope_theta": 10000.0}, True),
        ("eagle3", {"fc_order": (2, 1, 0)}, True),
        ("own-embedding", {"embedding": "target"}, True),
        ("eagle3", {"head": "target"}, True),
    ],
    ids=str,
)
def test_an_override_against_the_files_is_lossy(target, tmp_path, variant, overrides, is_lossy):
    source = save(tmp_path / "a", *random_drafter(variant))
    report = eaglekit.convert(source, tmp_path / "b", target, overrides=Overrides(**overrides))
    assert report.passed
    assert (Code.LOSSY in codes(report, "warning")) == is_lossy
