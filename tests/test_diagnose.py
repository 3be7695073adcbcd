"""`diagnose` finds the reading that the weights were trained for, and `convert --recipe` writes it."""

import itertools

import pytest
import torch

import eaglekit
from eaglekit import Code, Decoding, Prompts
from eaglekit.diagnosis.evidence import Evidence, explain_evidence
from tests.support import drafters
from tests.support.drafters import random_drafter, save
from tests.support.layouts import without
from tests.support.zoo import codes, runtime

TAPS = "eagle_aux_hidden_state_layer_ids"


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


def reordered(order):
    return lambda weights: {"fc.weight": weights["fc.weight"].unflatten(1, (len(order), -1))[:, order].flatten(1)}


# Changes to the config, and to the weights.
FAULTS = {
    "taps unstated": ({TAPS: None}, None),
    "taps off by one": ({TAPS: [0, 2, 6]}, None),
    "norm_before_residual": ({"norm_before_residual": False}, None),
    "norm_before_fc": ({"norm_before_fc": True}, None),
    "random embedding": ({}, lambda _: {"embed_tokens.weight": noise(64, 32)}),
    "fc order": ({}, reordered([2, 0, 1])),
}


@pytest.fixture(scope="module")
def sound(zoo):
    """Trained with taps and a norm option that are not the defaults, and for long enough to depend on them."""
    model, _ = zoo.target("llama")
    return drafters.train(model, *random_drafter("other-taps", norm_before_residual=True), steps=500)


def length(zoo, draft):
    return eaglekit.validate(None, draft, trace=zoo.trace(many=True)).acceptance.acceptance_length


def diagnosed(zoo, tmp_path, config, weights):
    return eaglekit.diagnose(None, save(tmp_path / "broken", config, weights), trace=zoo.trace(many=True))


PAIRS = [
    ("taps unstated", "norm_before_residual"),
    ("random embedding", "fc order"),
    ("taps off by one", "norm_before_fc"),
]


@pytest.mark.parametrize("names", [*itertools.combinations(FAULTS, 1), *PAIRS], ids=" + ".join)
def test_faults_are_repaired(cli, zoo, target, sound, tmp_path, names):
    config, weights = sound
    for fields, change in map(FAULTS.get, names):
        config, weights = config | fields, weights | (change(weights) if change else {})
    broken, recipe = save(tmp_path / "broken", config, weights), tmp_path / "recipes" / "repair.yaml"
    best = length(zoo, save(tmp_path / "sound", *sound))
    assert length(zoo, broken) < 0.97 * best
    result = cli(
        "diagnose", "--trace", zoo.trace(many=True), "--draft", broken, "--write-recipe", recipe, "--format", "json"
    )
    assert (result.code, "EK701" in result.out) == (1, True)
    assert cli("convert", broken, tmp_path / "out", "--target", target, "--recipe", recipe).code == 0
    assert length(zoo, tmp_path / "out") == result.json["diagnosis"]["acceptance_length_after"] >= 0.99 * best


def test_a_sound_drafter_is_left_alone(zoo, sound, tmp_path):
    report = diagnosed(zoo, tmp_path, *sound)
    assert (report.passed, report.diagnosis.overrides) == (True, {})
    assert report.diagnosis.readings_tried > 40


def test_drafters_that_cannot_run_as_they_stand(zoo, sound, tmp_path):
    config, weights = sound
    assert diagnosed(zoo, tmp_path, config | {TAPS: [1, 3, 99]}, weights).diagnosis.overrides == {"taps": (1, 3, 7)}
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
    assert report.diagnosis.acceptance_length_after == length(zoo, pair.draft)


def test_what_the_evidence_points_to(zoo, sound, tmp_path):
    config, weights = sound
    stale = diagnosed(zoo, tmp_path, config, weights | {"lm_head.weight": weights["lm_head.weight"].roll(7, 0)})
    assert (codes(stale), stale.diagnosis.overrides) == ({Code.MAP_STALE}, {})

    untrained = diagnosed(zoo, tmp_path, *random_drafter())
    assert "untrained weights" in untrained.findings[0].message

    few = {"lm_head.weight": weights["lm_head.weight"][:5], "d2t": weights["d2t"][:5]}
    assert Code.OUTSIDE_VOCABULARY in codes(
        diagnosed(zoo, tmp_path, config | {"draft_vocab_size": 5}, without(weights, "t2d") | few)
    )

    sure = Evidence(in_vocabulary=0.9, confidence=0.4, accuracy=0.05, relabelled_accuracy=0.07)
    assert "another target" in next(explain_evidence(sure, 1.06)).message


def test_too_few_prompts(zoo, pair):
    with pytest.raises(eaglekit.EaglekitError, match="too few prompts"):
        eaglekit.diagnose(None, pair.draft, trace=zoo.trace(), prompts=Prompts(limit=2))
