"""`diagnose` finds the reading that the weights were trained for, and `convert --recipe` writes it."""

import json
import shlex

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import eaglekit
from eaglekit import Code, Decoding, Prompts
from eaglekit.drafters.checks.noise import is_noise
from eaglekit.io.formats.torch import from_torch, to_torch
from eaglekit.measure.diagnosis.evidence import Evidence, explain_evidence
from eaglekit.trace.format import read_trace
from tests.support import drafters, targets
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
    ("RoPE base", "norm_before_fc", "taps past the end"),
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
    pasted = shlex.split(result.json["next_steps"][0]["command"])[4:]  # its options
    assert cli("convert", broken, broken.parent / "pasted", *pasted).code == 0
    assert length(trace, broken.parent / "pasted") == result.json["diagnosis"]["acceptance_length_after"]
    assert cli("convert", broken, out, "--target", target, "--recipe", recipe).code == 0
    assert length(trace, out) == result.json["diagnosis"]["acceptance_length_after"] >= 0.99 * best


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_stale_map_and_a_small_vocabulary(zoo, sound, tmp_path):
    config, weights = sound
    stale = diagnosed(zoo, tmp_path, config, weights | {"lm_head.weight": weights["lm_head.weight"].roll(7, 0)})
    assert (codes(stale), stale.diagnosis.overrides, stale.diagnosis.cause) == ({Code.MAP_STALE}, {}, "stale-map")

    few = {"lm_head.weight": weights["lm_head.weight"][:5], "d2t": weights["d2t"][:5] + 1}
    narrow = diagnosed(zoo, tmp_path, config | {"draft_vocab_size": 5}, without(weights, "t2d") | few)
    assert (codes(narrow), narrow.diagnosis.cause) == ({Code.OUTSIDE_VOCABULARY}, "unfamiliar-text")


def test_untrained_weights_lead_to_the_other_checkpoints(cli, zoo, run):
    result = cli("diagnose", run / "0", "--trace", zoo.trace(many=True))
    assert result.out.splitlines()[1] == "Most likely cause: the weights were never trained."
    assert f"error {Code.NEVER_TRAINED}" in result.out
    assert "untrained weights" in result.out
    assert result.out.splitlines()[-1].startswith(f"eaglekit validate {run} ")


def test_another_target_leads_to_the_one_that_is_named(zoo, target, sound, tmp_path):
    """It has the same size and tokenizer, so nothing in the files gives it away."""
    config, weights = sound
    draft = save(tmp_path / "draft", config | {"target_model_name_or_path": str(target)}, weights)
    targets.make_target("llama", tmp_path / "other", seed=1)
    report = eaglekit.diagnose(
        tmp_path / "other",
        draft,
        prompts=Prompts(file=zoo.many),
        decoding=Decoding(max_new_tokens=24),
        runtime=runtime(),
    )
    assert (report.diagnosis.cause, report.findings[0].code) == ("other-target", Code.OTHER_TARGET)
    assert "On everyday prompts it reaches only" in report.findings[0].message
    asked = f"--prompts {zoo.many} --max-new-tokens 24 --device cpu --no-cache"
    assert report.next_steps[0].command == f"eaglekit validate {draft} --as-trained --target {target} {asked}"


@pytest.mark.parametrize(
    ("everyday_length", "code"), [(1.4, Code.UNFAMILIAR_TEXT), (1.07, Code.OTHER_TARGET), (None, Code.UNFAMILIAR_TEXT)]
)
def test_a_run_on_everyday_text_tells_the_text_from_the_target(everyday_length, code):
    evidence = Evidence(0.9, 0.4, 0.05, 0.07, state_gain=0.8, everyday_length=everyday_length)
    assert next(explain_evidence(evidence, 1.06)).code is code


def test_a_drafter_that_is_sure_but_wrong_points_to_another_target():
    sure = Evidence(in_vocabulary=0.9, confidence=0.4, accuracy=0.05, relabelled_accuracy=0.07)
    assert "another target" in next(explain_evidence(sure, 1.06)).message


@given(st.integers(32, 200), st.integers(32, 200), st.integers(0, 1000))
@example(32, 64, 400)
def test_noise_is_known_at_any_size_and_a_learnt_direction_is_not_noise(rows, columns, seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(0, 0.02, (rows, columns))
    learnt = values + np.outer(generator.normal(0, 0.02, rows), generator.normal(0, 0.6, columns))
    assert [is_noise(from_torch(torch.tensor(each).float())) for each in (values, learnt)] == [True, False]


def test_what_muon_has_trained_is_not_noise():
    """Its steps are orthogonal, so the singular values stay level. Here they fall on a third of the inputs."""
    values = noise(128, 384)
    values[:, :128] += 8 * torch.linalg.qr(noise(256, 128)[128:]).Q
    assert torch.linalg.matrix_norm(values, 2) < 1.06 * values.std() * (128**0.5 + 384**0.5)
    assert not is_noise(from_torch(values))


def test_too_few_prompts(zoo, pair):
    with pytest.raises(eaglekit.EaglekitError, match="too few prompts"):
        eaglekit.diagnose(None, pair.draft, trace=zoo.trace(), prompts=Prompts(limit=2))


def test_prompts_that_settle_nothing_are_no_pass(cli, zoo, pair, tmp_path):
    result = cli("diagnose", pair.draft, "--trace", zoo.trace(), "--write-recipe", tmp_path / "repair.yaml")
    assert (result.code, "No fault found" in result.out, "Next, " in result.out) == (2, False, False)
    assert "There are too few prompts: these 6" in result.words
    assert "too few prompts" in (tmp_path / "repair.yaml").read_text()
    assert ("Searching, round 1..." in result.err, "Replaying..." in result.err) == (True, True)
