"""A drafter that was trained with a wide range, beside a target that is served in float16."""

import json
import shutil

import pytest

import eaglekit
from eaglekit import Code
from tests.support import drafters
from tests.support.layouts import edit_config
from tests.support.zoo import FINE, codes, runtime


@pytest.fixture(scope="module")
def half_target(target, tmp_path_factory):
    folder = shutil.copytree(target, tmp_path_factory.mktemp("half") / "target")
    edit_config(folder, dtype="float16")
    return folder


def in_bfloat16(folder, pair, gain=1):
    """A norm follows DFlash's fc, so a power of two there changes no draft."""
    weights = pair.weights | {"fc.weight": pair.weights["fc.weight"] * gain}
    cast = {name: each.bfloat16() if each.is_floating_point() else each for name, each in weights.items()}
    return drafters.save(folder, pair.config | {"dtype": "bfloat16"}, cast)


def measured(zoo, target, draft, *, dtype="auto", **options):
    prompts, decoding = (
        eaglekit.Prompts(file=zoo.prompts),
        eaglekit.Decoding(max_new_tokens=16, **options.pop("decoding", {})),
    )
    return eaglekit.validate(
        target, draft, prompts=prompts, decoding=decoding, runtime=runtime(dtype=dtype, cache=True), **options
    )


@pytest.mark.parametrize(("variant", "keeps"), [("dflash", FINE), ("dspark", "unknown")])
def test_check_cannot_pass_a_block_drafter_that_is_cast(zoo, target, half_target, tmp_path, variant, keeps):
    draft, engines = in_bfloat16(tmp_path, zoo.pair("llama", variant)), ["vllm@0.35", "vllm@0.36", "sglang"]
    report = eaglekit.check(draft, half_target, engines=engines)
    assert ([each.verdict for each in report.engines], codes(report)) == (["unknown", keeps, "unknown"], {Code.FLOAT16})
    assert eaglekit.check(draft, target, engines=engines).passed


def test_a_measurement_in_float16_settles_it(zoo, half_target, tmp_path):
    draft = in_bfloat16(tmp_path, zoo.pair("llama", "dflash"))
    cast, kept = (measured(zoo, half_target, draft, engine=engine) for engine in ("vllm@0.35", "vllm@0.36"))
    assert (cast.passed, Code.FLOAT16 in codes(cast, "warning")) == (True, True)
    assert cast.acceptance.acceptance_length == pytest.approx(kept.acceptance.acceptance_length, rel=0.05)
    assert measured(zoo, half_target, in_bfloat16(tmp_path / "dspark", zoo.pair("llama", "dspark"))).passed


@pytest.mark.parametrize(
    "options", [{}, {"live": True}, {"decoding": {"temperature": 0.8, "sample_drafts": True}}], ids=str
)
def test_an_overflow_shows_in_the_figure_and_fails(zoo, half_target, tmp_path, options):
    draft = in_bfloat16(tmp_path, zoo.pair("llama", "dflash"), gain=2**16)
    cast, kept = (measured(zoo, half_target, draft, engine=engine, **options) for engine in ("vllm@0.35", "vllm@0.36"))
    assert (cast.exit_code, Code.FLOAT16 in codes(cast), kept.passed) == (1, True, True)
    assert cast.acceptance.acceptance_length < 1.1 < kept.acceptance.acceptance_length


@pytest.mark.parametrize("live", [False, True])
def test_it_keeps_bfloat16_beside_a_target_that_runs_in_float16(zoo, target, tmp_path, live):
    draft = in_bfloat16(tmp_path, zoo.pair("llama", "dflash"), gain=2**15)
    assert (
        measured(zoo, target, draft, engine="vllm@0.36", dtype="float16", live=live).acceptance.acceptance_length > 1.2
    )
    assert not measured(zoo, target, draft, engine="vllm@0.35", dtype="float16", live=live).passed


def test_eagle_is_fine_there_until_it_is_seen_to_overflow(zoo, pair, half_target, tmp_path):
    draft = in_bfloat16(tmp_path, pair, gain=2**16)
    assert eaglekit.check(draft, half_target, engines=["vllm"]).passed
    assert Code.FLOAT16 in codes(measured(zoo, half_target, draft))


def test_sglang_is_not_told_to_cast_beside_a_float32_target(zoo, target, tmp_path):
    report = eaglekit.check(in_bfloat16(tmp_path, zoo.pair("llama", "dflash")), target, engines=["sglang"])
    assert "--dtype bfloat16" in report.engines[0].launch


def test_convert_launches_it_in_bfloat16(zoo, half_target, tmp_path):
    draft = in_bfloat16(tmp_path / "draft", zoo.pair("llama", "dflash"))
    for engine, is_cast in (("vllm@0.35", True), ("sglang", True), ("vllm@0.36", False)):
        report = eaglekit.convert(draft, tmp_path / engine, half_target, options=eaglekit.Conversion(engines=(engine,)))
        assert report.passed
        assert ("--dtype bfloat16" in report.engines[0].launch, Code.FLOAT16 in codes(report, "warning")) == (
            is_cast,
            is_cast,
        )


@pytest.mark.parametrize(("gain", "code"), [(1, 0), (2**16, 1)])
def test_a_recipe_measures_it_before_it_publishes(cli, zoo, half_target, tmp_path, gain, code):
    recipe = {
        "version": 1,
        "draft": str(in_bfloat16(tmp_path / "draft", zoo.pair("llama", "dflash"), gain)),
        "target": str(half_target),
        "output": str(tmp_path / "out"),
        "convert": {"engines": ["vllm", "sglang"]},
        "prompts": {"file": str(zoo.prompts)},
        "decoding": {"max_new_tokens": 16},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    result = cli("run", tmp_path / "recipe.yaml")
    assert (result.code, (tmp_path / "out").exists()) == (code, not code), result.text
