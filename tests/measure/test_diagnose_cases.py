"""Faults of the trained SmolLM2 drafters, on only eight short answers."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code, Decoding, Overrides, Prompts
from eaglekit.measure.diagnosis.coordinates import Coordinates
from tests.support import blocks
from tests.support.drafters import save
from tests.support.misreadings import as_adjacent_pairs, as_dspark
from tests.support.paths import EXAMPLE
from tests.support.zoo import codes, finding, runtime


def on_smollm2(test):
    return pytest.mark.slow(pytest.mark.hub(pytest.mark.xdist_group("diagnose")(test)))


def files(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def eight(smollm2, tmp_path_factory):
    path, short = tmp_path_factory.mktemp("eight") / "trace", Decoding(max_new_tokens=32)
    eaglekit.record(smollm2, path, taps="all", prompts=Prompts(limit=8), decoding=short, runtime=runtime())
    return path


def lengths(diagnosis):
    return round(diagnosis.acceptance_length_before, 3), round(diagnosis.acceptance_length_after, 3)


@on_smollm2
def test_dspark_with_an_unstated_anchor_keeps_its_mask_token(shared, eight, tmp_path, monkeypatch):
    """To save time, the auxiliary layers are only moved all together, and RoPE is left alone."""
    coordinates = Coordinates.coordinates
    monkeypatch.setattr(Coordinates, "coordinates", lambda space: coordinates(space)[:5])
    draft = save(tmp_path, *as_dspark(*files(shared / "drafters/smollm2-dflash")))
    diagnosis = eaglekit.diagnose(None, draft, trace=eight, decoding=Decoding(k=3)).diagnosis
    assert diagnosis.overrides == {"sample_from_anchor": False}
    assert lengths(diagnosis) == pytest.approx((1.122, 1.506), abs=0.015)


def test_dsparks_unstated_anchor_is_said_to_be_assumed(target, tmp_path):
    draft = blocks.deepspec(tmp_path, *blocks.random_drafter("dspark"))
    assumed = finding(eaglekit.check(draft, target), Code.VALUE_ASSUMED)
    assert assumed.message == "sample_from_anchor is not stated; the default true will be used."
    assert (assumed.severity, "--set sample_from_anchor=false" in assumed.fix) == ("warning", True)
    stated = eaglekit.check(draft, target, overrides=Overrides(sample_from_anchor=True))
    assert Code.VALUE_ASSUMED not in codes(stated, "warning")


@on_smollm2
def test_adjacent_pairs_are_found_and_put_back(cli, eight, tmp_path):
    config, weights = files(EXAMPLE)
    draft = save(tmp_path / "draft", config, weights | as_adjacent_pairs(config, weights))
    report = eaglekit.diagnose(None, draft, trace=eight)
    assert (report.diagnosis.overrides, lengths(report.diagnosis)) == ({"adjacent_pairs": True}, (1.366, 1.488))
    assert cli("convert", draft, tmp_path / "out", *shlex.split(report.next_steps[0].command)[4:]).code == 0
    written = files(tmp_path / "out")[1]
    for name in as_adjacent_pairs(config, weights):
        assert torch.equal(written[name], weights[name])


@on_smollm2
def test_a_lost_norm_gets_that_flag_or_no_guess(cli, eight, tmp_path):
    config, weights = files(EXAMPLE)
    draft = save(tmp_path, config | {"norm_before_residual": True}, weights)
    result = cli("diagnose", draft, "--trace", eight, "--format", "json")
    repair = result.json["diagnosis"]["overrides"]
    assert (result.code, repair) in ((1, {"norm_before_residual": False}), (2, {}))
    assert repair or "too few prompts" in result.json["findings"][0]["message"]
