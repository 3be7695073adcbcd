"""`diagnose` finds the reading that the weights were trained for, and `convert --recipe` writes it."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import eaglekit
from eaglekit import Code, Decoding, Prompts
from eaglekit.diagnosis.evidence import Evidence, explain_evidence
from eaglekit.files.torch import to_torch
from eaglekit.trace.format import read_trace
from tests.support import drafters
from tests.support.drafters import random_drafter, save
from tests.support.layouts import without
from tests.support.paths import EXAMPLE
from tests.support.zoo import codes, runtime

TAPS = "eagle_aux_hidden_state_layer_ids"


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def reordered(order):
    return lambda weights: {"fc.weight": weights["fc.weight"].unflatten(1, (len(order), -1))[:, order].flatten(1)}


# Changes to the example's config, and to its weights.
FAULTS = {
    "far taps": ({TAPS: [6, 10, 20]}, None),
    "taps past the end": ({TAPS: [2, 15, 99]}, None),
    "norm_before_residual": ({"norm_before_residual": True}, None),
    "norm_before_fc": ({"norm_before_fc": True}, None),
    "RoPE base": ({"rope_theta": 100.0}, None),
    "random embedding": ({}, lambda _: {"embed_tokens.weight": 0.02 * noise(49152, 576)}),
    "fc order": ({}, reordered([2, 0, 1])),
}
CASES = [
    ("far taps", "norm_before_residual"),
    ("random embedding", "fc order"),
    ("RoPE base", "norm_before_fc"),
    ("taps past the end",),
]


@pytest.fixture(scope="module")
def real_trace(smollm2, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "trace"
    eaglekit.record(
        smollm2, path, taps="all", prompts=Prompts(limit=20), decoding=Decoding(max_new_tokens=56), runtime=runtime()
    )
    return path


def length(trace, draft):
    return eaglekit.validate(None, draft, trace=trace).acceptance.acceptance_length


def assert_repaired(cli, trace, target, broken, best):
    recipe, out = broken.parent / "recipes" / "repair.yaml", broken.parent / "out"
    result = cli("diagnose", "--trace", trace, "--draft", broken, "--write-recipe", recipe, "--format", "json")
    assert (result.code, "EK701" in result.out) == (1, True)
    assert (result.json["diagnosis"]["acceptance_length_before"] or 1) < 0.97 * best
    assert cli("convert", broken, out, "--target", target, "--recipe", recipe).code == 0
    assert length(trace, out) == result.json["diagnosis"]["acceptance_length_after"] >= 0.99 * best


@pytest.mark.hub
@pytest.mark.xdist_group("diagnose")
@pytest.mark.parametrize("names", [(), *CASES], ids=" + ".join)
def test_the_example_is_repaired_or_left_alone(cli, smollm2, real_trace, tmp_path, names):
    config, weights = json.loads((EXAMPLE / "config.json").read_text()), load_file(EXAMPLE / "model.safetensors")
    for fields, change in map(FAULTS.get, names):
        config, weights = config | fields, weights | (change(weights) if change else {})
    draft = save(tmp_path / "draft", config, weights)
    if names:
        assert_repaired(cli, real_trace, smollm2, draft, length(real_trace, EXAMPLE))
    else:
        report = eaglekit.diagnose(None, draft, trace=real_trace)
        assert (report.passed, report.diagnosis.overrides) == (True, {})


@pytest.fixture(scope="module")
def sound(zoo):
    """Trained on the target's own answers, with taps and a norm option that are not the defaults."""
    rows = [to_torch(recording.tokens).long() for recording in read_trace(zoo.trace(many=True)).recordings]
    tokens = pad_sequence((rows * 2)[:128], batch_first=True)
    untrained = random_drafter("other-taps", norm_before_residual=True)
    return drafters.train(zoo.target("llama")[0], *untrained, steps=200, tokens=tokens)


def diagnosed(zoo, tmp_path, config, weights):
    return eaglekit.diagnose(None, save(tmp_path / "broken", config, weights), trace=zoo.trace(many=True))


def test_two_faults_of_a_drafter_with_other_options(cli, zoo, target, sound, tmp_path):
    config, weights = sound
    broken = save(
        tmp_path / "broken", config | {"norm_before_residual": False}, weights | {"embed_tokens.weight": noise(64, 32)}
    )
    assert_repaired(
        cli, zoo.trace(many=True), target, broken, length(zoo.trace(many=True), save(tmp_path / "sound", *sound))
    )
    assert diagnosed(zoo, tmp_path, *sound).diagnosis.overrides == {}


def test_drafters_that_cannot_run_as_they_stand(zoo, sound, tmp_path):
    config, weights = sound
    report = diagnosed(zoo, tmp_path, config, without(weights, "lm_head.weight"))
    assert (report.diagnosis.overrides["head"], report.diagnosis.acceptance_length_before) == ("target", None)
    assert codes(diagnosed(zoo, tmp_path, config, without(weights, "norm.weight"))) == {Code.TENSOR_MISSING}


def test_eagle1s_inputs_in_the_other_order(zoo, tmp_path):
    pair = zoo.pair("llama", "eagle1")
    broken = save(tmp_path, pair.config, pair.weights | reordered([1, 0])(pair.weights))
    report = eaglekit.diagnose(
        pair.target, broken, prompts=Prompts(file=zoo.many), decoding=Decoding(max_new_tokens=24), runtime=runtime()
    )
    assert report.diagnosis.overrides == {"fc_order": (1, 0)}
    assert report.diagnosis.acceptance_length_after == length(zoo.trace(many=True), pair.draft)


def test_what_the_evidence_points_to(zoo, sound, tmp_path):
    config, weights = sound
    stale = diagnosed(zoo, tmp_path, config, weights | {"lm_head.weight": weights["lm_head.weight"].roll(7, 0)})
    assert (codes(stale), stale.diagnosis.overrides) == ({Code.MAP_STALE}, {})

    untrained = diagnosed(zoo, tmp_path, *random_drafter())
    assert "untrained weights" in untrained.findings[0].message

    few = {"lm_head.weight": weights["lm_head.weight"][:5], "d2t": weights["d2t"][:5] + 1}
    assert Code.OUTSIDE_VOCABULARY in codes(
        diagnosed(zoo, tmp_path, config | {"draft_vocab_size": 5}, without(weights, "t2d") | few)
    )

    sure = Evidence(in_vocabulary=0.9, confidence=0.4, accuracy=0.05, relabelled_accuracy=0.07)
    assert "another target" in next(explain_evidence(sure, 1.06)).message


def test_too_few_prompts(zoo, pair):
    with pytest.raises(eaglekit.EaglekitError, match="too few prompts"):
        eaglekit.diagnose(None, pair.draft, trace=zoo.trace(), prompts=Prompts(limit=2))
