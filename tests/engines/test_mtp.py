"""MTP heads that a quantizer dropped or left off the ignore list: found from headers, and repaired in an overlay."""

import json
from itertools import product

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, EaglekitError
from eaglekit.drafters.mtp.families import FAMILIES
from eaglekit.engines.catalogue import releases_of
from eaglekit.engines.mtp.facts import stored_values
from eaglekit.engines.mtp.rows import rows_of
from tests.support import drafters, mtp, quantize
from tests.support.zoo import FINE, LOSS, STOP, codes, finding

BOTH = ("vllm", "sglang")
METHODS = ("W8A8", "W4A16", "fp8", "awq", "modelopt", "gptq")
SHARDS = [f"mtp.layers.0.self_attn.{name}_proj" for name in "qkvo"]
SHARDS += ["mtp.fc", *(f"mtp.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))]


def verdicts(model, *engines):
    return [each.verdict for each in eaglekit.check(model, model, engines=engines or BOTH).engines]


def repaired(source, target, out, engines=BOTH, **options):
    return eaglekit.convert(source, None, target, options=Conversion(engines=engines, target_out=out), **options)


@pytest.mark.parametrize("family", mtp.FAMILIES)
def test_a_sound_head_passes(tmp_path, family):
    model = mtp.save_model(tmp_path / "model", family)
    report = eaglekit.check(model, model)
    assert (report.passed, report.drafter.kind) == (True, "mtp")
    assert '"method": "mtp"' in next(each.launch for each in report.engines if each.engine == "vllm@0.36")
    assert eaglekit.inspect(model).drafter.values["files"].value == [mtp.HEAD_SHARD]


@pytest.mark.parametrize("family", mtp.FAMILIES)
@pytest.mark.parametrize("sharded", [True, False])
def test_a_dropped_head_is_found_and_put_back(tmp_path, family, sharded):
    source = mtp.save_model(tmp_path / "source", family)
    target = mtp.save_model(tmp_path / "target", family, "W8A8", head="dropped", sharded=sharded)
    assert codes(eaglekit.check(target, target)) == {Code.MTP_HEAD_MISSING}
    assert verdicts(target) == [LOSS, LOSS]

    report = repaired(source, target, tmp_path / "out", engines=("vllm",))
    assert report.conversion.written
    assert verdicts(tmp_path / "out", "vllm") == [FINE]
    written, original = mtp.indexed_tensors(tmp_path / "out"), mtp.indexed_tensors(source)
    head = [name for name in original if name.startswith(("mtp.", "model.layers.2."))]
    assert head and all(torch.equal(written[name], original[name]) for name in head)
    assert written["model.layers.0.self_attn.o_proj.weight"].dtype == torch.int8
    assert (tmp_path / "out" / "tokenizer_config.json").is_file()
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_which_releases_notice_a_dropped_head(tmp_path):
    quantized = mtp.save_model(tmp_path / "quantized", "deepseek_v3", "fp8", head="dropped")
    assert verdicts(quantized, "vllm@0.16", "vllm@0.33", "vllm@0.35") == [LOSS, STOP, LOSS]
    assert verdicts(mtp.save_model(tmp_path / "plain", head="dropped")) == [STOP, LOSS]


@pytest.mark.parametrize(
    ("family", "method"),
    [*product(["qwen3_5"], METHODS), *product(["deepseek_v3", "glm4_moe"], METHODS[:-1])],
)
def test_an_unlisted_head_is_found_and_listed(tmp_path, family, method):
    model = mtp.save_model(tmp_path / "model", family, method)
    assert codes(eaglekit.check(model, model, engines=BOTH)) == {Code.QUANTIZATION_SCOPE}
    assert repaired(model, model, tmp_path / "out").conversion.written
    assert set(verdicts(tmp_path / "out", *BOTH, "vllm@0.20", "sglang@0.5.14")) == {FINE}
    assert (tmp_path / "out" / mtp.HEAD_SHARD).is_symlink()
    assert repaired(tmp_path / "out", tmp_path / "out", tmp_path / "again").conversion is None


@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_head_needs_no_list_and_must_not_be_on_one(tmp_path, method):
    assert verdicts(mtp.save_model(tmp_path / "sound", "glm4_moe", method, head="quantized")) == [FINE, FINE]
    ignore = ["model.layers.2.self_attn.o_proj"]
    listed = mtp.save_model(tmp_path / "listed", "glm4_moe", method, head="quantized", ignore=ignore)
    assert verdicts(listed, "vllm") == [STOP]


def test_no_list_exempts_experts_from_gptq_in_sglang(tmp_path):
    model = mtp.save_model(tmp_path / "model", "glm4_moe", "gptq")
    assert repaired(model, model, tmp_path / "for-vllm", ("vllm",)).passed
    report = repaired(model, model, tmp_path / "for-sglang", ("sglang",))
    assert "whatever the ignore list says" in finding(report, Code.QUANTIZATION_SCOPE).message
    assert not (tmp_path / "for-sglang").exists()


def test_names_that_one_engine_does_not_match(tmp_path):
    by_shards = mtp.save_model(tmp_path / "shards", "qwen3_5", "W8A8", ignore=SHARDS)
    assert verdicts(by_shards, "vllm", "sglang@0.5.20", "sglang") == [FINE, LOSS, FINE]
    report = eaglekit.check(by_shards, by_shards, engines=["sglang@0.5.20"])
    assert "mtp.layers.0.self_attn.qkv_proj" in finding(report, Code.QUANTIZATION_SCOPE).message

    as_stored = mtp.save_model(tmp_path / "stored", "glm4_moe", "W8A8", ignore=[r"re:model\.layers\.2\..*"])
    assert verdicts(as_stored) == [FINE, LOSS]
    assert verdicts(mtp.save_model(tmp_path / "parent", "qwen3_5", "fp8", ignore=["mtp"])) == [LOSS, FINE]
    assert verdicts(mtp.save_model(tmp_path / "some", "qwen3_5", "fp8", ignore=SHARDS[1:])) == [STOP, STOP]


def test_sglang_renames_only_the_layer_of_deepseek_v3(tmp_path):
    for depth, verdict in ((61, FINE), (60, LOSS)):
        model = mtp.save_model(
            tmp_path / str(depth), "deepseek_v3", "fp8", depth=depth, ignore=[f"model.layers.{depth}"]
        )
        assert verdicts(model, "sglang") == [verdict]


def test_a_list_may_not_reach_the_models_own_layers(tmp_path):
    model = mtp.save_model(tmp_path / "model", "qwen3_next", "W8A8")
    assert codes(repaired(model, model, tmp_path / "out")) == {Code.QUANTIZATION_SCOPE}
    assert not (tmp_path / "out").exists()


def test_a_head_from_a_quantized_source_is_dequantized(tmp_path):
    source = mtp.save_model(tmp_path / "source", "deepseek_v3", "fp8", head="quantized")
    target = mtp.save_model(tmp_path / "target", "deepseek_v3", "awq", head="dropped")
    assert repaired(source, target, tmp_path / "out").passed
    name = "model.layers.2.self_attn.o_proj.weight"
    plain = mtp.indexed_tensors(mtp.save_model(tmp_path / "plain", "deepseek_v3"))[name]
    assert torch.equal(mtp.indexed_tensors(tmp_path / "out")[name], quantize.rounded_parts(plain, "fp8")[1].bfloat16())


def test_a_count_that_was_removed_comes_back(tmp_path):
    source, target = (mtp.save_model(tmp_path / name, "glm4_moe") for name in ("source", "target"))
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
    assert verdicts(target) == [STOP, STOP]
    del config["num_nextn_predict_layers"]
    (target / "config.json").write_text(json.dumps(config))
    assert verdicts(target) == ["unknown", "unknown"]
    assert repaired(source, target, tmp_path / "out").passed
    assert verdicts(tmp_path / "out") == [FINE, FINE]


def test_nothing_is_written_from_an_unfit_source_or_in_a_dry_run(tmp_path):
    target = mtp.save_model(tmp_path / "target", "qwen3_5", "fp8", head="dropped")
    assert codes(repaired(target, target, tmp_path / "out")) == {Code.CANNOT_CONVERT}
    assert codes(repaired(mtp.save_model(tmp_path / "deeper", depth=3), target, tmp_path / "out")) == {
        Code.WRONG_TARGET
    }
    assert repaired(mtp.save_model(tmp_path / "source"), target, tmp_path / "out", dry_run=True).passed
    assert not (tmp_path / "out").exists()


def test_an_index_that_promises_too_much(tmp_path):
    model = mtp.save_model(tmp_path / "model")
    (model / mtp.HEAD_SHARD).write_bytes((model / mtp.BODY_SHARD).read_bytes())
    with pytest.raises(EaglekitError, match="tensors that its shards lack"):
        eaglekit.check(model, model)


def test_the_command_line(cli, tmp_path):
    source, target = (
        mtp.save_model(tmp_path / "source"),
        mtp.save_model(tmp_path / "target", method="fp8", head="dropped"),
    )
    assert cli("check", target, "--target", target).code == 1
    assert "--target-out" in cli("convert", source, "--target", target).err
    assert cli("convert", source, "--target", target, "--target-out", tmp_path / "out").code == 0
    assert cli("check", tmp_path / "out", "--target", tmp_path / "out").code == 0
    assert cli("check", source, "--target", source, "--engine", "llamacpp").code == 2


def test_a_drafter_that_copies_the_count_is_still_a_drafter(target, tmp_path):
    config, weights = drafters.random_drafter("mla")
    draft = drafters.save(tmp_path, config | {"num_nextn_predict_layers": 1}, weights)
    assert eaglekit.check(draft, target).drafter.method == "mla-eagle3"


def test_every_release_with_a_class_was_asked_about_it():
    """Two releases' class for EXAONE 4.5 could not be built, and their verdict is unknown."""
    differing = [
        (release.name, family.name)
        for engine in BOTH
        for release, family in product(releases_of(engine), FAMILIES)
        if bool(stored_values(engine, release.version, family.name))
        != any(row.covers(release, family.name) for row in rows_of(engine, "class"))
    ]
    assert differing == [("vllm@0.20", "exaone4_5"), ("vllm@0.21", "exaone4_5")]
