"""Block drafters in llama.cpp and TensorRT-LLM. tests/engines/real/test_llamacpp.py holds the first to the real one."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, EaglekitError
from eaglekit.io.formats.checkpoint import open_checkpoint
from eaglekit.io.tensors import from_array
from tests.support import blocks, ggufs, layouts, quantize
from tests.support.drafters import save
from tests.support.zoo import CRASH, FINE, LOSS, STOP, assert_close, codes

SELECTOR = blocks.DFLASH2["nested"] | {"selector_top_k": 5}  # as many as llama.cpp fits into a tiny drafter's width
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": blocks.BASE["rope_theta"]}}
REFUSED = {
    "llamacpp": ["dflash-mixed", "dflash-open-window", "dflash-biased", "dspark-gated", "dspark-rnn", "dspark-top-k"],
    "trtllm": ["dflash-causal", "dflash-own-tables", "dspark-gated", "dspark-rnn", "dspark-top-k"],
}


def saved(folder, variant="dflash", **fields):
    fields = {"nested": SELECTOR} | fields if variant == "dflash2" else fields
    return save(folder, *blocks.random_drafter(variant, **fields))


def convert(source, out, target, *engines, **options):
    return eaglekit.convert(source, out, target, options=Conversion(engines=engines, **options))


def reading(draft, target, engine="trtllm", **options):
    return eaglekit.check(draft, target, engines=[engine], **options).engines[0]


@pytest.fixture(scope="module")
def gguf(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dspark")
    assert convert(saved(folder / "source", "dspark"), folder / "draft.gguf", target, "llamacpp").passed
    return folder / "draft.gguf"


def test_a_plain_dflash_is_served_by_both(cli, target, tmp_path):
    source = saved(tmp_path / "source")
    served = cli("check", source, "--target", target, "--engine", "trtllm")
    assert (served.code, '"decoding_type": "DFlash"' in served.words) == (0, True)
    other = cli("check", source, "--target", target, "--engine", "llamacpp")
    assert ("loads only GGUF" in other.words, "no class" in other.words) == (True, False)
    converted = cli("convert", source, tmp_path / "a.gguf", "--target", target, "--engine", "llamacpp")
    assert (converted.code, "--spec-type draft-dflash" in converted.words) == (0, True)
    assert cli("check", tmp_path / "a.gguf", "--target", target, "--source", source).code == 0


@pytest.mark.parametrize("engine", REFUSED)
@pytest.mark.parametrize("variant", blocks.VARIANTS)
def test_each_kind_is_converted_exactly_or_refused(zoo, target, tmp_path, variant, engine):
    source, out = saved(tmp_path / "source", variant), tmp_path / "out"
    assert convert(source, out, target, engine).passed == out.exists() == (variant not in REFUSED[engine])
    if out.exists():
        expected = zoo.logits(source, k=4)
        assert_close(zoo.logits(out, k=4), expected)
        assert_close(zoo.logits(out, engine, k=4), expected)
        assert eaglekit.check(out, target, engines=[engine], source=source).passed


@pytest.mark.parametrize("variant", ["dflash-sliding", "dspark-late", "dflash2"])
def test_one_folder_serves_all_four_engines(target, tmp_path, variant):
    report = convert(saved(tmp_path / "a", variant), tmp_path / "b", target, "vllm", "sglang", "trtllm", "llamacpp")
    assert {each.verdict for each in report.engines} == {FINE}


def test_an_open_window_has_no_spelling_for_both_vllm_and_trtllm(target, tmp_path):
    assert not convert(saved(tmp_path / "a", "dflash-open-window"), tmp_path / "b", target, "vllm", "trtllm").passed


def test_a_gguf_needs_no_key_of_ours(zoo, target, tmp_path):
    source = saved(tmp_path / "a", "dspark-late", **blocks.SLIDING, partial_rotary_factor=0.5, draft_vocab_size=56)
    assert convert(source, tmp_path / "b.gguf", target, "llamacpp").passed
    bare = ggufs.edited(tmp_path / "b.gguf", tmp_path / "c.gguf")
    assert_close(zoo.logits(bare, "llamacpp", k=4), zoo.logits(source, k=4))
    assert convert(bare, tmp_path / "d", target, "vllm").passed
    assert_close(zoo.logits(tmp_path / "d", "vllm", k=4), zoo.logits(source, k=4))


def test_a_gguf_has_tokens_even_without_the_targets_tokenizer(target, tmp_path):
    config = shutil.copy(target / "config.json", tmp_path)
    assert convert(saved(tmp_path / "a"), tmp_path / "b.gguf", config, "llamacpp").passed
    assert len(open_checkpoint(tmp_path / "b.gguf").metadata["tokenizer.ggml.tokens"]) == blocks.BASE["vocab_size"]


def test_a_gguf_follows_a_target_with_multimodal_positions(target, tmp_path):
    other = layouts.target_config(tmp_path / "target", target, rope_parameters={"mrope_section": [2, 1, 1]})
    assert convert(saved(tmp_path / "a"), tmp_path / "b.gguf", other, "llamacpp").passed
    assert open_checkpoint(tmp_path / "b.gguf").metadata["dflash.rope.dimension_sections"] == [4, 0, 0, 0]


def test_a_block_size_that_llamacpp_needs_is_not_taken_for_the_trained_one(target, tmp_path):
    assert convert(saved(tmp_path / "a", "dspark", block_size=None), tmp_path / "b.gguf", target, "llamacpp").passed
    assert reading(tmp_path / "b.gguf", target, "llamacpp").launch.endswith("--spec-draft-n-max 3")


def test_a_confidence_head_is_padded_to_what_llamacpp_builds(target, tmp_path):
    config, weights = blocks.random_drafter("dspark")
    narrow = weights["confidence_head.proj.weight"][:, : config["hidden_size"]].contiguous()
    source = save(tmp_path / "a", config, weights | {"confidence_head.proj.weight": narrow})
    assert convert(source, tmp_path / "b.gguf", target, "llamacpp").passed
    padded = open_checkpoint(tmp_path / "b.gguf").tensors["conf_proj.weight"].array()
    assert np.array_equal(padded, np.pad(narrow, ((0, 0), (0, config["markov_rank"]))))


@pytest.mark.parametrize(
    ("keys", "tensors", "verdict"),
    [
        ({"dflash.target_layers": [1, 3, 8]}, {}, CRASH),
        ({"dflash.attention.sliding_window": 4, "dflash.attention.sliding_window_pattern": [True] * 2}, {}, FINE),
        ({"dflash.attention.sliding_window": 3, "dflash.attention.sliding_window_pattern": [True] * 2}, {}, "unknown"),
        ({"dflash.target_layers": None}, {}, STOP),
        ({"dflash.block_size": None}, {}, STOP),
        ({"tokenizer.ggml.model": "none"}, {}, CRASH),
        ({"tokenizer.ggml.mask_token_id": None}, {}, CRASH),
        ({}, {"blk.1.attn_k_norm.weight": None}, STOP),
    ],
)
def test_how_llamacpp_reads_an_edited_file(target, gguf, tmp_path, keys, tensors, verdict):
    assert reading(ggufs.edited(gguf, tmp_path / "a.gguf", keys, tensors), target, "llamacpp").verdict == verdict


def test_llamacpp_selects_among_no_more_tokens_than_fit_the_width(target, tmp_path):
    source = save(tmp_path / "a", *blocks.random_drafter("dflash2"))
    assert Code.ENGINE_OPTION in codes(convert(source, tmp_path / "b.gguf", target, "llamacpp"))


def test_a_k_that_llamacpp_would_lower_is_undecided(cli, zoo, target, gguf):
    result = cli("validate", gguf, "--target", target, "--trace", zoo.trace(), "-k", 5)
    assert (result.code, "would draft 4 tokens in a round, not 5" in result.words) == (2, True)


@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({"dflash.embedding_scale": 5.0}, {}),
        ({"dflash.rope.dimension_sections": [2, 1, 1, 0]}, {}),
        ({}, {"blk.0.attn_sinks.weight": from_array(np.zeros(4, np.float32))}),
    ],
)
def test_a_gguf_with_other_maths_is_refused_by_name(gguf, tmp_path, keys, tensors):
    with pytest.raises(EaglekitError, match=next(iter(keys | tensors)).removeprefix("dflash.")) as refusal:
        eaglekit.inspect(ggufs.edited(gguf, tmp_path / "a.gguf", keys, tensors))
    assert refusal.value.finding.code is Code.UNSUPPORTED


@pytest.mark.parametrize(
    ("write", "variant", "fields", "verdict"),
    [
        (save, "dflash-mixed", {}, FINE),
        (save, "dflash-open-window", {}, LOSS),
        (save, "dflash2", blocks.SLIDING | {"is_causal": False}, FINE),
        (save, "dflash2", {"nested": SELECTOR | {"selector_top_k": 1}}, STOP),
        (save, "dflash", {"nested": {"shift_label": True}}, STOP),
        (save, "dflash", {"nested": {"use_swa": True}}, STOP),
        (save, "dflash", {"nested": {"target_layer_ids": [-1, 2, 5]}}, CRASH),
        (save, "dflash", {"layer_types": ["full_attention"]}, STOP),
        (save, "dflash", {"architectures": ["LlamaForCausalLM"]}, "unknown"),
        (save, "dflash", {"dtype": "float16"}, "unknown"),
        (save, "dspark-late", {}, LOSS),
        (save, "dspark", {"nested": {"causal": True}}, STOP),
        (save, "dspark", {"draft_vocab_size": 56}, STOP),
        (blocks.deepspec, "dflash", {}, LOSS),  # its ids are not under dflash_config
        (blocks.deepspec, "dspark", {}, FINE),
        (blocks.specforge_dspark, "dspark", {}, FINE),
        (blocks.modelopt, "dspark", {}, FINE),
        (blocks.modelopt, "dflash-open-window", {}, LOSS),  # no layer is marked as sliding
        (blocks.torchspec, "dflash", {}, "unknown"),
        (blocks.speculators, "dflash", {}, STOP),
        (blocks.speculators, "dspark", ROPE, FINE),
        (blocks.speculators, "dspark", {}, LOSS),  # it does not take rope_theta from there
        (blocks.speculators, "dspark-late", ROPE, LOSS),
        (blocks.speculators, "dspark", ROPE | blocks.SLIDING, LOSS),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_how_trtllm_reads_each_trainers_files(target, tmp_path, write, variant, fields, verdict):
    assert reading(write(tmp_path, *blocks.random_drafter(variant, **fields)), target).verdict == verdict


@pytest.mark.parametrize(
    ("variant", "rows", "verdict"), [("dspark", [3], FINE), ("dspark", range(3, 48), LOSS), ("dflash", [3], LOSS)]
)
def test_trtllm_keeps_only_dsparks_mask_row(zoo, target, tmp_path, variant, rows, verdict):
    config, weights = blocks.random_drafter(variant)
    table = zoo.target("llama")[0].get_input_embeddings().weight.detach().index_fill(0, torch.tensor(rows), 1)
    source = save(tmp_path, config, weights | {"embed_tokens.weight": table})
    assert reading(source, target).verdict == verdict
    assert torch.equal(zoo.logits(source, "trtllm"), zoo.logits(source)) == (verdict == FINE)


def test_trtllm_warns_of_a_short_context(target, tmp_path):
    report = eaglekit.check(saved(tmp_path, max_position_embeddings=64), target, engines=["trtllm"])
    assert Code.CONTEXT in codes(report, "warning")


@pytest.mark.parametrize("engine", REFUSED)
def test_a_quantized_block_drafter_is_dequantized(target, tmp_path, engine):
    quantize.quantize(saved(tmp_path / "plain"), tmp_path / "packed", "W4A16")
    assert reading(tmp_path / "packed", target, engine).verdict == {"trtllm": "unknown", "llamacpp": STOP}[engine]
    assert convert(tmp_path / "packed", tmp_path / "out", target, engine).passed


def test_trtllms_command_fits_its_limits(target, tmp_path):
    def launched(context):
        other = layouts.target_config(tmp_path / f"target{context}", target, max_position_embeddings=context)
        source = saved(tmp_path / f"a{context}", "dspark", **blocks.SLIDING, is_causal=False, block_size=7)
        words = shlex.split(convert(source, tmp_path / f"b{context}", other, "trtllm").engines[0].launch)
        return json.loads(words[2]), int(words[words.index("--max_batch_size") + 1])

    settings, requests = launched(2048)
    assert requests == 8192 // 8
    assert launched(1 << 20)[1] == 63  # with the spare one, 8 GiB at 128 bytes a token
    assert settings["kv_cache_config"] == {"enable_block_reuse": False}
    expected = {"decoding_type": "DSpark", "block_size": 7, "max_draft_len": 7, "attention_backend": "VANILLA"}
    assert expected.items() <= settings["speculative_config"].items()
