"""One `convert` gives a fine-tuned, merged or quantized model its base's MTP head, in every family."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code, Conversion
from eaglekit.drafters.mtp.head import open_head
from tests.support import mtp
from tests.support.heads import MODELS, save_model
from tests.support.repackaging import BODY, DAMAGES, Files, quantize_model
from tests.support.zoo import FINE, codes, finding

FAMILIES = [name for name, model in MODELS.items() if not model.assistant]
NEEDING_THE_BASE = ("dropped", "no-norm", "no-matrix", "another-head")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return lambda name: root / name if (root / name).exists() else save_model(name, root / name)


def changed(base, folder, *changes):
    files = Files.of(base)
    for change in changes:
        change(files)
    return files.save(folder, base)


def graft(base, model, out, engine="vllm"):
    return eaglekit.convert(base, None, model, options=Conversion(engines=(engine,), target_out=out))


def loaded(folder):
    """Engines read whole files, so no tensor may lie in one beside those that the index names."""
    tensors = mtp.indexed_tensors(folder)
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert sorted(name for file in set(index.values()) for name in load_file(folder / file)) == sorted(tensors)
    return tensors


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


@pytest.mark.quick(24)
@pytest.mark.parametrize("damage", [*NEEDING_THE_BASE, "unindexed", "in-a-folder", "misprefixed"])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_overlay_holds_the_bases_tensors(bases, tmp_path, name, damage):
    base = bases(name)
    model = changed(base, tmp_path / "model", DAMAGES[damage])
    assert eaglekit.check(model, model, engines=["vllm"]).passed == (damage == "another-head")
    assert graft(base if damage in NEEDING_THE_BASE else model, model, tmp_path / "out").passed
    assert_same(loaded(tmp_path / "out"), load_file(base / "model.safetensors"))
    assert graft(base, tmp_path / "out", tmp_path / "again").conversion is None


@pytest.mark.parametrize("damage", ["unmapped", "beside"])
def test_engines_find_a_head_in_any_file_that_they_open(bases, tmp_path, damage):
    model = changed(bases("glm"), tmp_path / "model", DAMAGES[damage])
    assert [each.verdict for each in eaglekit.check(model, model, engines=["vllm", "sglang"]).engines] == [FINE, FINE]


@pytest.mark.parametrize("name", ["qwen3_next", "deepseek", "hy3"])
def test_stacked_experts_are_parted(bases, tmp_path, name):
    model = changed(bases(name), tmp_path / "model", DAMAGES["stacked"])
    assert "stacked" in finding(eaglekit.check(model, model, engines=["vllm@0.20"]), Code.MTP_HEAD_MISSING).message
    assert graft(model, model, tmp_path / "out", "vllm@0.20").passed
    assert_same(loaded(tmp_path / "out"), load_file(bases(name) / "model.safetensors"))


@pytest.mark.parametrize("name", ["glm_three", "minimax_m3", "exaone4_5"])
@pytest.mark.parametrize("has_base", [True, False])
def test_a_lost_count_comes_from_the_base_or_the_tensors(bases, tmp_path, name, has_base):
    model = changed(bases(name), tmp_path / "model", DAMAGES["uncounted"])
    assert Code.CONFIG_CONTRADICTED in codes(eaglekit.check(model, model))
    assert graft(bases(name) if has_base else model, model, tmp_path / "out").passed
    assert open_head(tmp_path / "out").declared == open_head(bases(name)).declared


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mimo"])
def test_a_model_that_transformers_saved(bases, tmp_path, name):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    base, tuned = bases(name), tmp_path / "tuned"
    is_multimodal = hasattr(AutoConfig.from_pretrained(base), "vision_config")
    (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_pretrained(base).save_pretrained(
        tuned
    )
    assert Code.MTP_HEAD_MISSING in codes(eaglekit.check(tuned, tuned))
    report = graft(base, tuned, tmp_path / "out")
    assert report.passed, report.findings
    assert_same(loaded(tmp_path / "out"), load_file(tuned / "model.safetensors") | Files.of(base).head)


def test_lists_that_were_cut_to_the_models_depth_are_restored(bases, tmp_path):
    def cut(files):
        files.config["text_config"]["layer_types"] = files.config["text_config"]["layer_types"][:2]

    model = changed(bases("step"), tmp_path / "model", DAMAGES["dropped"], cut)
    assert graft(bases("step"), model, tmp_path / "out").passed
    assert open_head(tmp_path / "out").model.text.values == open_head(bases("step")).model.text.values


def test_added_tokens_reach_the_heads_copies(bases, tmp_path):
    def grow(files):
        files.config["vocab_size"] += 2
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            files.body[name] = torch.cat([files.body[name], files.body[name][:2]])

    model = changed(bases("glm"), tmp_path / "model", DAMAGES["dropped"], grow)
    assert graft(bases("glm"), model, tmp_path / "out").passed
    tensors = loaded(tmp_path / "out")
    assert torch.equal(tensors["model.layers.2.shared_head.head.weight"], tensors["lm_head.weight"])
    assert torch.equal(tensors["model.layers.2.embed_tokens.weight"], tensors["model.embed_tokens.weight"])


def test_a_head_does_not_fit_a_model_whose_experts_were_pruned(bases, tmp_path):
    def prune(files):
        files.config["n_routed_experts"] -= 1

    kept = changed(bases("glm"), tmp_path / "kept", prune)
    assert "1 more experts" in finding(eaglekit.check(kept, kept), Code.CONFIG_CONTRADICTED).message
    dropped = changed(bases("glm"), tmp_path / "dropped", prune, DAMAGES["dropped"])
    assert codes(graft(bases("glm"), dropped, tmp_path / "out")) == {Code.WRONG_TARGET}


def test_a_head_that_lacks_an_expert_gets_them_all_again(bases, tmp_path):
    model = changed(bases("glm"), tmp_path / "model", lambda files: files.without(r"experts\.3\."))
    assert "1 experts" in eaglekit.check(model, model).findings[0].message
    assert graft(bases("glm"), model, tmp_path / "out").passed
    assert_same(loaded(tmp_path / "out"), load_file(bases("glm") / "model.safetensors"))


def test_a_quantized_head_stays_if_it_is_the_bases_and_makes_way_if_not(bases, tmp_path):
    base, quantized = bases("glm"), partial(quantize_model, method="W8A8", head="quantized")
    assert graft(base, changed(base, tmp_path / "same", quantized), tmp_path / "none").conversion is None
    other = changed(base, tmp_path / "other", DAMAGES["another-head"], quantized)
    assert graft(base, other, tmp_path / "out").passed
    head = {name: each for name, each in loaded(tmp_path / "out").items() if name.startswith("model.layers.2.")}
    assert_same(head, Files.of(base).head)
    assert not (tmp_path / "out" / BODY).is_symlink()


def test_a_head_in_the_models_own_format_is_not_dequantized(bases, tmp_path):
    base = changed(bases("glm"), tmp_path / "base", partial(quantize_model, method="W8A8", head="quantized"))
    quantized = partial(quantize_model, method="W8A8", head="unlisted")
    model = changed(bases("glm"), tmp_path / "model", quantized, DAMAGES["dropped"])
    assert graft(base, model, tmp_path / "out").passed
    assert_same(loaded(tmp_path / "out"), load_file(base / BODY))


def test_what_an_engine_builds_plain_is_dequantized(bases, tmp_path):
    model = changed(bases("glm"), tmp_path / "model", partial(quantize_model, method="W8A8", head="overlisted"))
    assert graft(model, model, tmp_path / "out").passed
    name = "model.layers.2.self_attn.k_proj.weight"
    torch.testing.assert_close(loaded(tmp_path / "out")[name], Files.of(bases("glm")).head[name], atol=0.01, rtol=0)
