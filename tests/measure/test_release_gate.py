"""A pass is shown: by an engine that is served today, on the files that will be served, with a figure that holds."""

import json
import shutil

import pytest
import torch

import eaglekit
from eaglekit import Code, Conversion, Gates, Overrides
from tests.support import quantize, targets
from tests.support.drafters import save
from tests.support.recipes import write_recipe
from tests.support.zoo import FINE, NEW_TOKENS, codes, counters, finding, recorded, write_log


@pytest.fixture
def release(zoo, pair, tmp_path):
    """Runs a recipe whose output is `tmp_path / "out"`."""

    def run(draft, **changes):
        values = {"draft": draft, "target": pair.target, "output": tmp_path / "out", "trace": zoo.trace()}
        return eaglekit.run(write_recipe(tmp_path / "recipe.yaml", **values | changes))

    return run


@pytest.mark.parametrize(
    ("fields", "only"),
    [({"num_hidden_layers": 2}, "vllm@0.11"), ({"architectures": ["Qwen2ForCausalLM"]}, "trtllm")],
)
def test_another_engine_or_release_counts_only_when_it_is_named(pair, tmp_path, fields, only):
    draft = save(tmp_path, pair.config | fields, pair.weights)
    report = eaglekit.check(draft, pair.target)
    assert any(each.verdict == FINE and each.engine.startswith(only) for each in report.engines)
    assert (report.exit_code, Code.NO_ENGINE in codes(report)) == (1, True)
    assert eaglekit.check(draft, pair.target, engines=[only]).passed


def test_a_gguf_is_gated_on_llama_cpp(zoo, pair, tmp_path):
    gguf = tmp_path / "draft.gguf"
    eaglekit.convert(pair.draft, gguf, pair.target, options=Conversion(engines=("llamacpp",)))
    assert eaglekit.check(gguf, pair.target).passed
    assert eaglekit.validate(None, gguf, trace=zoo.trace()).passed


def test_a_loss_on_the_cpus_runner_is_not_called_fine(zoo):
    block = zoo.pair("llama", "dflash")
    on_cpu, on_gpu = (
        eaglekit.check(block.draft, block.target, engines=[f"vllm@0.32+{each}"]) for each in ("cpu", "gpu")
    )
    assert (on_cpu.exit_code, on_gpu.exit_code) == (1, 0)
    assert "k_norm" in finding(on_cpu, Code.ENGINE_OPTION).message


def test_a_recipe_without_an_output_gates_the_files_that_it_was_given(release, unservable, pair):
    broken = unservable["only an old release"]
    assert (release(broken, output=None).exit_code, release(broken).exit_code) == (1, 0)
    assert release(broken, output=None, as_trained=True).passed
    assert release(pair.draft, output=None).passed


def test_a_weight_of_zeros_is_an_error(pair, tmp_path):
    draft = save(tmp_path / "draft", pair.config, pair.weights | {"fc.weight": 0 * pair.weights["fc.weight"]})
    for report in (eaglekit.check(draft, pair.target), eaglekit.convert(draft, tmp_path / "out", pair.target)):
        assert (report.exit_code, codes(report)) == (1, {Code.UNTRAINED})


def _with_noise(folder, pair, *, matters):
    """A wider MLP, whose first 2048 units are as they were initialised."""
    generator, mlp = torch.Generator().manual_seed(0), "layers.0.mlp.{}_proj.weight".format
    gate, up, down = (pair.weights[mlp(name)] for name in ("gate", "up", "down"))
    weights = {
        mlp("gate"): torch.cat([0.02 * torch.randn(2048, 32, generator=generator), gate]),
        mlp("up"): torch.cat([torch.randn(2048, 32, generator=generator), up]),
        mlp("down"): torch.cat([1000 * matters * torch.randn(32, 2048, generator=generator), down], 1),
    }
    return save(folder, pair.config | {"intermediate_size": 2048 + len(gate)}, pair.weights | weights)


@pytest.mark.parametrize("matters", [False, True])
def test_noise_is_undecided_until_a_measurement_settles_it(zoo, pair, release, tmp_path, matters):
    draft = _with_noise(tmp_path / "draft", pair, matters=matters)
    for report in (eaglekit.check(draft, pair.target), eaglekit.convert(draft, tmp_path / "out", pair.target)):
        assert (report.exit_code, codes(report), (tmp_path / "out").exists()) == (2, {Code.UNTRAINED}, False)
    assert eaglekit.validate(None, draft, trace=zoo.trace()).exit_code == int(matters)
    assert (release(draft).exit_code, (tmp_path / "out").exists()) == (int(matters), not matters)


def test_both_embeddings_are_tried_before_one_is_published(zoo, pair, release, tmp_path):
    table = pair.model.get_input_embeddings().weight.detach()
    noise = torch.randn(table.shape, generator=torch.Generator().manual_seed(0))
    draft = save(tmp_path / "draft", pair.config, pair.weights | {"embed_tokens.weight": table + 2 * noise})
    report = release(draft, trace=zoo.trace(many=True))
    assert (report.exit_code, codes(report), (tmp_path / "out").exists()) == (1, {Code.OWN_EMBEDDING}, False)
    assert "--set embedding=target" in finding(report, Code.OWN_EMBEDDING).fix
    mended = release(draft, overrides={"embedding": "target"})
    assert (mended.passed, counters(mended)) == (True, counters(zoo.validate(pair)))


def test_an_embedding_that_was_trained_is_published(zoo, release):
    assert release(zoo.pair("llama", "own-embedding").draft, trace=zoo.trace(many=True)).passed


def test_another_models_answers_give_no_card_its_figure(zoo, pair, release, tmp_path):
    targets.make_target("llama", tmp_path / "other", seed=1)
    recorded(tmp_path / "other", tmp_path / "trace", eaglekit.Prompts(file=zoo.many))
    log = {"file": write_log(tmp_path / "log.jsonl", tmp_path / "trace"), "answers": "logged"}
    report = release(pair.draft, trace=None, prompts=log)
    assert (report.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert finding(report, Code.FOREIGN_ANSWERS).undecided


def test_an_engine_that_stops_drafting_is_not_given_the_full_figure(zoo, pair, tmp_path):
    def under_vllm(context):
        draft = save(tmp_path / str(context), pair.config | {"max_position_embeddings": context}, pair.weights)
        return eaglekit.validate(None, draft, trace=zoo.trace(), engine="vllm@0.32+cpu")

    report = under_vllm(NEW_TOKENS)
    assert (report.exit_code, finding(report, Code.CONTEXT).undecided) == (2, True)
    assert under_vllm(512).passed  # no request goes so far


def test_a_loss_follows_the_files(zoo, pair, release, tmp_path):
    source = save(tmp_path / "source", pair.config | {"norm_before_residual": True}, pair.weights)
    options = {"options": Conversion(engines=("sglang",)), "overrides": Overrides(norm_before_residual=False)}
    assert Code.LOSSY in codes(eaglekit.convert(source, tmp_path / "lossy", pair.target, **options), "warning")
    bare = shutil.copytree(tmp_path / "lossy", tmp_path / "bare", ignore=shutil.ignore_patterns("eaglekit-*"))
    assert Code.LOSSY in codes(eaglekit.check(bare, pair.target), "warning")

    assert release(pair.draft).passed
    assert "as they were trained" in (tmp_path / "out" / "README.md").read_text()
    assert release(bare).passed
    card = (tmp_path / "out" / "README.md").read_text().replace("\\", "")
    assert ("as they were trained" in card, "norm_before_residual" in card) == (False, True)


def test_a_quantized_copy_is_held_against_its_source(pair, tmp_path):
    quantize.quantize(pair.draft, tmp_path / "same", "W8A8")
    name = "layers.0.mlp.up_proj.weight"
    quantize.quantize(
        save(tmp_path / "changed", pair.config, pair.weights | {name: pair.weights[name].flip(0)}),
        tmp_path / "other",
        "W8A8",
    )
    for copy, differs in (("same", False), ("other", True)):
        report = eaglekit.check(tmp_path / copy, pair.target, source=pair.draft)
        assert any(each.found == name and each.code is Code.SOURCE_DIFFERS for each in report.findings) == differs


def test_an_upgrade_of_the_engine_is_gated_on_a_baseline(zoo, pair, tmp_path):
    draft = save(tmp_path / "draft", pair.config, pair.weights)
    before = eaglekit.validate(None, draft, trace=zoo.trace(many=True), engine="vllm@0.30")
    (tmp_path / "base.json").write_text(eaglekit.render(before, "json"))
    after = eaglekit.validate(
        None, draft, trace=zoo.trace(many=True), engine="vllm@0.36", gates=Gates(baseline=tmp_path / "base.json")
    )
    assert (after.passed, after.baseline.change) == (True, 0)
    assert json.loads((tmp_path / "base.json").read_text())["settings"]["engine"] == "vllm@0.30"
