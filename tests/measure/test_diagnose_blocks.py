"""`diagnose`, `record` and `run` on block drafters."""

import json

import pytest

import eaglekit
from eaglekit import Decoding, Prompts
from eaglekit.measure.diagnosis.coordinates import Coordinates
from tests.support.drafters import save
from tests.support.recipes import write_recipe
from tests.support.zoo import NEW_TOKENS, counters, runtime


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("variant", "nested", "repair"),
    [
        ("dflash", {}, {}),
        ("dflash", {"sample_from_anchor": True}, {"sample_from_anchor": False}),
        ("dflash-sliding", {"causal": False}, {"causal": True}),
        ("dflash", {"mask_token_id": 9}, {"mask_token_id": 3}),
    ],
    ids=str,
)
def test_the_reading_that_was_trained_is_found(zoo, tmp_path, monkeypatch, variant, nested, repair):
    """Only the coordinates of a block are searched: so tiny a drafter hardly minds its taps."""
    coordinates = Coordinates.coordinates
    monkeypatch.setattr(Coordinates, "coordinates", lambda space: coordinates(space)[:4])
    pair = zoo.pair("llama", variant)
    draft = save(tmp_path, pair.config | {"dflash_config": pair.config["dflash_config"] | nested}, pair.weights)
    report = eaglekit.diagnose(None, draft, trace=zoo.trace(many=True), decoding=Decoding(k=4), runtime=runtime())
    assert report.diagnosis.overrides == repair


@pytest.mark.parametrize("variant", ["dspark", "mla"])
def test_a_release_from_a_recipe_and_a_trace_of_it(zoo, tmp_path, variant):
    pair, out = zoo.pair("llama", variant), tmp_path / "out"
    measuring = {"prompts": {"file": zoo.prompts}, "decoding": {"max_new_tokens": NEW_TOKENS}}
    recipe = write_recipe(
        tmp_path / "recipe.yaml", version=1, target=pair.target, draft=pair.draft, output=out, **measuring
    )
    report = eaglekit.run(recipe)
    assert report.passed
    assert json.loads((out / "config.json").read_text())["architectures"] == pair.config["architectures"]

    options = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=NEW_TOKENS)}
    eaglekit.record(pair.target, tmp_path / "trace", drafts=[out], **options)
    assert counters(eaglekit.validate(None, out, trace=tmp_path / "trace")) == counters(zoo.validate(pair))
