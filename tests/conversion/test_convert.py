"""Conversion keeps the draft logits, or refuses and leaves nothing behind."""

import json
import shlex

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

import eaglekit
from eaglekit import Code, Conversion, Overrides
from tests.support import layouts
from tests.support.drafters import VARIANTS, random_drafter, save
from tests.support.layouts import contents, target_config, without
from tests.support.zoo import ENGINES, assert_close, codes, counters, runtime

MANIFEST = "eaglekit-manifest.json"
EAGLE1 = " ".join(name for name in VARIANTS if VARIANTS[name].get("kind"))
ORIGINAL = "eagle3 full-vocabulary shared-head own-embedding linear-rope"
ORIGINAL += " eagle1 eagle1-fc-bias eagle1-qwen2 eagle1-two-layers"
_REFUSED = {
    "vllm@0.11": "own-embedding full-vocabulary norm-before-fc fc-norm both-fc-norms norm-output two-layers other-taps "
    "one-tap four-taps final-state attention-bias fc-bias qk-norm mixed-windows mrope hass-norms",
    "vllm@0.32": "final-state mixed-windows fc-bias hass-norms",
    "vllm@0.36": "fc-bias hass-norms",
    "sglang": "own-embedding norm-before-residual one-tap four-taps attention-bias mlp-bias qk-norm mixed-windows "
    "llama4 hass-norms",
    "trtllm": f"{EAGLE1} own-embedding norm-before-residual both-fc-norms one-tap four-taps qk-norm window "
    "mixed-windows logit-scale mrope",
    "llamacpp": f"{EAGLE1} fc-norm both-fc-norms norm-output two-layers one-tap four-taps final-state attention-bias "
    "mlp-bias fc-bias qk-norm window mixed-windows logit-scale partial-rope mrope",
    "speculators": f"{EAGLE1} both-fc-norms final-state narrow odd-heads fc-bias logit-scale mrope",
    "original": " ".join(set(VARIANTS) - set(ORIGINAL.split())),
}
REFUSED = {reader: names.split() for reader, names in _REFUSED.items()}  # everything else must convert


def convert(draft, out, target, overrides=None, **options):
    return eaglekit.convert(draft, out, target, options=Conversion(**options), overrides=overrides or Overrides())


@pytest.mark.quick(9)
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_drafter_to_every_reader_and_back(zoo, target, tmp_path, variant):
    source = save(tmp_path / "source", *random_drafter(variant))
    expected, refused = zoo.logits(source), set()
    for reader in REFUSED:
        engine, out, again, back = reader if reader in ENGINES else None, *(tmp_path / f"{reader}-{n}" for n in "abc")
        options = {"engines": (reader,)} if engine else {"layout": reader}
        report = convert(source, out, target, **options)
        if not report.passed:
            assert (report.exit_code, out.exists()) == (1, False)
            refused.add(reader)
            continue
        errors = codes(eaglekit.check(out, target, engines=[engine] if engine else []))
        assert errors <= (set() if engine else {Code.NO_ENGINE}), reader  # a trainer's layout need suit no engine
        assert_close(zoo.logits(out, engine), expected)
        assert convert(out, again, target, **options).passed
        assert contents(again, MANIFEST) == contents(out, MANIFEST), reader
        if variant not in REFUSED["vllm@0.36"]:
            assert convert(out, back, target).passed
            assert_close(zoo.logits(back, "vllm"), expected)
        if reader != "llamacpp":  # what other tools see, without our key
            config = without(json.loads((out / "config.json").read_text()), "eaglekit")
            (out / "config.json").write_text(json.dumps(config))
            assert_close(zoo.logits(out), expected)
            inner = config.get("transformer_layer_config", config)
            assert transformers.AutoConfig.for_model(**inner).rope_parameters["rope_theta"] == 500
    assert refused == {reader for reader, variants in REFUSED.items() if variant in variants}


@pytest.mark.parametrize(
    ("variant", "engines"),
    [("eagle3", ENGINES), ("two-layers", ENGINES[1:5]), ("eagle1-qwen2", ENGINES[1:4]), ("eagle1", ENGINES[1:4])],
)
def test_one_checkpoint_for_several_engines(zoo, target, tmp_path, variant, engines):
    source = save(tmp_path / "a", *random_drafter(variant))
    assert convert(source, tmp_path / "b", target, engines=engines).passed
    for engine in engines:
        assert_close(zoo.logits(tmp_path / "b", engine), zoo.logits(source))


def test_the_option_that_prevents_it_is_named(cli, target, tmp_path):
    source = save(tmp_path / "a", *random_drafter("norm-before-residual"))
    result = cli("convert", source, tmp_path / "b", "--target", target, "--engine", "vllm", "--engine", "sglang")
    assert result.code == 1
    assert "sglang@1.0 reads norm_before_residual as false" in result.out


def test_the_gguf_package_reads_our_file(target, tmp_path):
    config, weights = random_drafter()
    source = save(tmp_path / "a", config, {n: w.bfloat16() if w.is_floating_point() else w for n, w in weights.items()})
    assert convert(source, tmp_path / "b.gguf", target, engines=("llamacpp",)).passed
    reader = gguf.GGUFReader(tmp_path / "b.gguf")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert reader.fields["eagle3.target_layers"].contents() == [2, 4, 5]
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == 64
    assert tensors["d2t"].data.tolist() == weights["t2d"].nonzero()[:, 0].tolist()
    queries = torch.from_numpy(gguf.dequantize(tensors["blk.0.attn_q.weight"].data, gguf.GGMLQuantizationType.BF16))
    assert torch.equal(queries[:4], weights["layers.0.self_attn.q_proj.weight"].bfloat16().float()[[0, 4, 1, 5]])
    assert eaglekit.convert(
        source, tmp_path / "b.gguf", target, options=Conversion(engines=("llamacpp",)), overwrite=True
    ).passed


def kv_heads(folder):
    return json.loads((folder / "config.json").read_text())["num_key_value_heads"]


def test_kv_heads_are_repeated_and_duplicates_dropped(zoo, target, tmp_path):
    source = save(tmp_path / "a", *random_drafter("attention-bias"))
    plain = convert(source, tmp_path / "b", target)
    assert any(step.transform == "kv heads" and not step.applied for step in plain.conversion.steps)
    assert convert(source, tmp_path / "c", target, kv_heads=4).passed
    assert convert(tmp_path / "c", tmp_path / "d", target, kv_heads="target").passed
    assert (kv_heads(tmp_path / "c"), kv_heads(tmp_path / "d")) == (4, 2)
    assert_close(zoo.logits(tmp_path / "c", "vllm"), zoo.logits(source))
    assert contents(tmp_path / "d", MANIFEST) == contents(tmp_path / "b", MANIFEST)
    assert codes(convert(source, tmp_path / "e", target, kv_heads=3)) == {Code.KV_GEOMETRY}


def test_kv_heads_are_repeated_when_an_engine_needs_it(target, tmp_path):
    mixed = target_config(tmp_path / "mixed", target, layer_types=["sliding_attention", "full_attention"] * 4)
    assert convert(
        save(tmp_path / "a", *random_drafter(num_key_value_heads=1)), tmp_path / "b", mixed, engines=("vllm@0.11",)
    ).passed
    assert kv_heads(tmp_path / "b") == 2


def test_more_kv_heads_than_the_target(zoo, tmp_path):
    pair = zoo.pair("llama", "eagle1-qwen2")
    refused = convert(pair.draft, tmp_path / "a", pair.target, kv_heads="target")
    assert "--target-out" in refused.findings[0].fix
    assert convert(pair.draft, tmp_path / "a", pair.target, kv_heads="target", target_out=tmp_path / "t").passed
    assert (kv_heads(tmp_path / "a"), kv_heads(tmp_path / "t")) == (4, 4)
    overlaid = type(pair)(pair.model, tmp_path / "t", pair.config, pair.weights, tmp_path / "a")
    before = zoo.validate(pair)
    assert counters(zoo.validate(overlaid)) == counters(before)

    options = Conversion(kv_heads="target", average_kv_heads=True)
    measuring = {
        "prompts": eaglekit.Prompts(file=zoo.prompts),
        "decoding": eaglekit.Decoding(max_new_tokens=24),
        "runtime": runtime(),
    }
    lossy = eaglekit.convert(pair.draft, tmp_path / "b", pair.target, options=options, **measuring)
    assert Code.LOSSY in codes(lossy, "warning")
    assert lossy.conversion.acceptance_length_before == before.acceptance.acceptance_length
    assert lossy.conversion.acceptance_length_after != lossy.conversion.acceptance_length_before
    keys = pair.weights["layers.0.self_attn.k_proj.weight"]
    assert_close(
        load_file(tmp_path / "b" / "model.safetensors")["layers.0.self_attn.k_proj.weight"][:8],
        (keys[:8] + keys[8:16]) / 2,
    )


def test_embeddings_are_copied_and_tied(zoo, pair, tmp_path):
    source = save(tmp_path / "a", *random_drafter("shared-head"))
    assert convert(source, tmp_path / "b", pair.target, embeddings="copy").passed
    assert convert(tmp_path / "b", tmp_path / "c", pair.target, embeddings="tie").passed
    copied, tied = (load_file(tmp_path / name / "model.safetensors") for name in "bc")
    assert copied.keys() - tied.keys() == {"embed_tokens.weight", "lm_head.weight"}
    assert torch.equal(copied["lm_head.weight"], pair.model.lm_head.weight)
    for name in "bc":
        assert_close(zoo.logits(tmp_path / name, "vllm"), zoo.logits(source))


def test_a_table_that_differs_in_one_value_is_never_dropped(pair, tmp_path, monkeypatch):
    monkeypatch.setattr("eaglekit.io.tensors._WHOLE_BYTES", {False: 0})
    monkeypatch.setattr("eaglekit.io.tensors._SAMPLE_BYTES", 1)
    config, weights = random_drafter()
    table = pair.model.get_input_embeddings().weight.detach().clone()
    table[5, 3] += 1
    source = save(tmp_path / "a", config, weights | {"embed_tokens.weight": table})
    assert any("probably equal" in finding.message for finding in eaglekit.check(source, pair.target).findings)
    assert codes(convert(source, tmp_path / "b", pair.target, embeddings="tie")) == {Code.TABLE_REPLACED}
    assert codes(convert(source, tmp_path / "b", pair.target, engines=("sglang",))) == {Code.TABLE_REPLACED}
    assert convert(source, tmp_path / "b", pair.target, Overrides(embedding="target")).passed


def test_a_frozen_head_is_rebuilt_on_request(zoo, pair, tmp_path):
    config, weights = random_drafter()
    weights["lm_head.weight"] = pair.model.lm_head.weight.detach()[weights["t2d"]]
    source = save(tmp_path / "a", config, without(weights, "lm_head.weight"))
    assert codes(convert(source, tmp_path / "b", pair.target)) == {Code.HEAD_MISSING}
    assert convert(source, tmp_path / "b", pair.target, Overrides(head="target")).passed
    assert_close(zoo.logits(tmp_path / "b", "vllm"), zoo.oracle_logits(config, weights))


@pytest.mark.parametrize("variant", ["eagle3", "full-vocabulary"])
def test_a_head_in_any_order_is_sorted(zoo, target, tmp_path, variant):
    config, weights = random_drafter(variant)
    rows = torch.arange(config["draft_vocab_size"])
    shuffled = {
        "lm_head.weight": weights["lm_head.weight"].flip(0),
        "d2t": (rows + weights.get("d2t", 0)).flip(0) - rows,
    }
    assert convert(save(tmp_path / "a", config, weights | shuffled), tmp_path / "b", target).passed
    assert_close(zoo.logits(tmp_path / "b", "vllm"), zoo.oracle_logits(config, weights))


def test_casts_round_as_torch_does_and_refuse_to_overflow(target, tmp_path):
    config, weights = random_drafter()
    weights["fc.weight"][0, 0] = 70000
    source = save(tmp_path / "a", config, weights)
    refused = convert(source, tmp_path / "b", target, dtype="float16")
    assert codes(refused) == {Code.CANNOT_CONVERT}
    assert "fc.weight holds a value of 70000" in refused.findings[0].message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a"]
    assert convert(source, tmp_path / "b", target, dtype="bfloat16").passed
    stored = load_file(tmp_path / "b" / "model.safetensors")
    assert torch.equal(stored["fc.weight"], weights["fc.weight"].bfloat16())
    assert stored["d2t"].dtype == torch.int64


def test_shards_papers_and_the_manifest(cli, zoo, target, tmp_path):
    source = save(tmp_path / "a", *random_drafter())
    for name in ("README.md", "LICENSE.txt", "optimizer.log"):
        (source / name).write_text(name)
    (source / "NOTICE").symlink_to(target / "config.json")
    result = cli("convert", source, tmp_path / "b", "--target", target, "--max-shard-size", "20KB")
    assert "vllm serve" in result.out
    written = contents(tmp_path / "b")
    assert {"README.md", "LICENSE.txt", "model.safetensors.index.json"} <= written.keys()
    assert not {"optimizer.log", "NOTICE"} & written.keys()
    assert max(len(content) for name, content in written.items() if name.endswith(".safetensors")) < 21000
    assert_close(zoo.logits(tmp_path / "b"), zoo.logits(source))
    manifest = json.loads(written[MANIFEST])
    assert manifest["tensors"].keys() == load_file(source / "model.safetensors").keys()
    assert shlex.split(manifest["launch"]["vllm@0.36"])[:3] == ["vllm", "serve", target.name]
    cli("convert", source, tmp_path / "c", "--target", target, "--max-shard-size", "20KB")
    assert contents(tmp_path / "c") == written


def test_a_dry_run_writes_nothing(cli, target, tmp_path):
    source = save(tmp_path / "a", *random_drafter("eagle1-qwen2"))
    result = cli("convert", source, tmp_path / "new" / "b", "--target", target, "--dry-run")
    assert result.code == 0
    assert ("folded fc.bias" in result.out, "vllm serve" in result.out) == (True, False)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda weights: without(weights, "norm.weight"), "Missing tensor: norm.weight"),
        (lambda weights: without(weights, "d2t", "t2d"), "d2t is missing"),
        (lambda weights: weights | {"extra.weight": torch.ones(2)}, "Unknown tensor: extra.weight"),
        (lambda weights: weights | {"fc.weight": weights["fc.weight"][:-1]}, "fc.weight has the shape [31, 96]"),
        (lambda weights: weights | {"d2t": weights["d2t"][:-1]}, "d2t has the shape [55]"),
        (lambda weights: layouts.renamed(weights, ("up_proj", "upper")), "Missing tensor: layers.0.mlp.up_proj.weight"),
    ],
)
def test_bad_tensors_are_named_and_leave_nothing(cli, target, tmp_path, change, named):
    config, weights = random_drafter()
    source = save(tmp_path / "a", config, change(weights))
    for result in (
        cli("convert", source, tmp_path / "new" / "b", "--target", target),
        cli("validate", "--draft", source, "--target", target),
    ):
        assert result.code == 1
        assert named in result.out
    assert list(tmp_path.iterdir()) == [source]


def test_a_wrong_target_and_an_existing_output(cli, pair, tmp_path):
    other = target_config(tmp_path / "other", pair.target, hidden_size=48)
    result = cli("convert", pair.draft, tmp_path / "out", "--target", other)
    assert (result.code, "Wrong target" in result.out, (tmp_path / "out").exists()) == (1, True, False)
    for flags, said in (((), "already exists"), (("--overwrite",), "no checksums show")):
        result = cli("convert", pair.draft, other, "--target", pair.target, *flags)
        assert (result.code, said in result.err, list(contents(other))) == (2, True, ["config.json"])
    assert cli("convert", pair.draft, tmp_path / "out", "--target", pair.target, "--max-shard-size", "9KB").code == 0
    assert cli("convert", pair.draft, tmp_path / "out", "--target", pair.target, "--overwrite").code == 0
    assert contents(tmp_path / "out").keys() == {"config.json", "model.safetensors", MANIFEST}
