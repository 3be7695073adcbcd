"""Every command on an MTP head, and on Gemma 4's assistant."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
import transformers
import yaml

import eaglekit
from eaglekit import Code, Conversion, EaglekitError, Gates, Prompts
from eaglekit.trace.format import read_trace, write_trace
from tests.support.counting_server import counting_server
from tests.support.feature_server import Features, serving_features
from tests.support.measured_heads import BODY, seeded_prompts, tiny
from tests.support.paths import ROOT
from tests.support.zoo import codes, counters, runtime, write_prompts


@pytest.fixture
def mimo(tmp_path):
    return tiny("mimo", tmp_path)


def without_head(tensors):
    return {name: tensor for name, tensor in tensors.items() if "mtp" not in name}


def scaled(part, factor):
    return lambda tensors: {name: tensor * factor if part in name else tensor for name, tensor in tensors.items()}


def tuned(model):
    """As transformers saves a fine-tune of MiMo: other weights, no head, and Qwen2's class."""
    change = scaled("layers.1.mlp.down", -3)
    return model.rewritten("tuned", lambda all: without_head(change(all)), architectures=["Qwen2ForCausalLM"])


def test_a_model_is_its_own_target(mimo, cli):
    run = cli("validate", mimo.model, "--prompts", mimo.prompts.file, "--max-new-tokens", 24, "--format", "json")
    assert run.json["passed"]
    assert run.json["acceptance"]["acceptance_length"] == mimo.validate().acceptance.acceptance_length
    assert run.json["drafter"]["values"]["normed_input"] == {"value": False, "source": "as vllm@0.36 runs it"}
    assert '"method": "mtp"' in run.json["next_steps"][0]["command"]
    assert run.json["notes"] == ["This is vllm@0.36's figure. --engine sglang runs the head otherwise."]
    assert mimo.rewritten("renamed", architectures=["Qwen2ForCausalLM"]).validate().exit_code == 1


def test_a_trace_serves_both_engines_with_only_the_heads_shard(mimo, tmp_path):
    model = mimo.sharded()
    trace = model.record(tmp_path / "trace", drafts=[model.model])
    expected = {engine: counters(model.validate(engine=engine)) for engine in ("vllm", "sglang")}
    assert expected["vllm"] != expected["sglang"]
    (model.model / BODY).unlink()
    for engine, its_counters in expected.items():
        report = eaglekit.validate(None, model.model, trace=trace, engine=engine)
        assert (report.passed, counters(report)) == (True, its_counters)


@pytest.mark.parametrize("name", ["mimo", "deepseek_v4", "gemma4"])
def test_a_trace_replays_without_its_target(tmp_path, name):
    model = tiny(name, tmp_path)
    trace = model.record(tmp_path / "trace", drafts=[model.draft] if name == "gemma4" else [])
    assert counters(eaglekit.validate(None, model.draft, trace=trace)) == counters(model.validate())


def test_logged_answers_and_a_recording_server(mimo, tmp_path):
    generated, trace = mimo.validate(), read_trace(mimo.record(tmp_path / "trace"))
    records = [{"prompt_token_ids": each.prompt_ids(), "token_ids": each.output_ids()} for each in trace.recordings]
    logged = mimo.validate(prompts=Prompts(file=write_prompts(tmp_path / "log.jsonl", records), answers="logged"))
    assert logged.acceptance.drafts == generated.acceptance.drafts

    body = transformers.AutoModelForCausalLM.from_pretrained(mimo.model)
    with serving_features(Features(body, tmp_path / "saved", str(mimo.model), (2,), "features-at-2")) as url:
        served = mimo.record(tmp_path / "served", drafts=[mimo.model], server=url)
    assert counters(eaglekit.validate(None, mimo.model, trace=served)) == counters(generated)


def test_a_server_is_held_against_its_own_maths(mimo, tmp_path):
    trace = mimo.record(tmp_path / "trace")
    earned = mimo.validate(engine="sglang").acceptance
    with counting_server(trace, earned.requests, "sglang") as url:
        report = eaglekit.validate(None, mimo.model, trace=trace, server=url)
    assert report.passed
    assert report.server.reference_length == earned.acceptance_length != mimo.validate().acceptance.acceptance_length


def test_a_baseline_gates_a_head(mimo, tmp_path):
    (tmp_path / "baseline.json").write_text(json.dumps(mimo.validate().to_dict()))
    gates = Gates(baseline=tmp_path / "baseline.json")
    assert mimo.validate(gates=gates).passed
    assert mimo.rewritten("damaged", scaled("token_layernorm", -1)).validate(gates=gates).exit_code == 1


def test_a_head_is_grafted_and_held_against_its_base(mimo, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tuned(mimo)
    assert model.validate().acceptance is None
    preview = model.validate(draft=mimo.model)
    assert (preview.exit_code, Code.MTP_HEAD_MISSING in codes(preview)) == (1, True)

    assert cli(*shlex.split(preview.next_steps[0].command)[1:]).code == 0
    grafted = tmp_path / "tuned-with-head"
    report = eaglekit.validate(None, [mimo.model, grafted], **mimo.options())
    base, theirs = report.reports
    assert (report.comparison.of, report.passed) == ("targets", True)
    assert (counters(base), counters(theirs)) == (counters(mimo.validate()), counters(preview))
    assert theirs.standing.change < 0


def test_only_the_targets_own_head_passes(mimo, tmp_path):
    other = mimo.rewritten("retrained", scaled("token_layernorm", 0.3))
    report = mimo.validate(draft=other.model)
    assert codes(report) == {Code.MTP_OTHER_HEAD}
    assert counters(report) == counters(other.validate()) != counters(mimo.validate())
    assert mimo.validate(draft=other.model, as_trained=True).passed
    assert mimo.validate(draft=mimo.sharded().model).passed

    for name, recorded in (("own", mimo), ("lost", tuned(mimo))):
        trace = recorded.record(tmp_path / name)
        assert Code.MTP_OTHER_HEAD in codes(eaglekit.validate(None, other.model, trace=trace))
    older = read_trace(tmp_path / "own")
    write_trace(tmp_path / "older", replace(older, details={"prompts": "some"}))
    assert eaglekit.validate(None, mimo.model, trace=tmp_path / "older").exit_code == 2
    assert eaglekit.validate(mimo.model, mimo.model, trace=tmp_path / "older").passed


def test_a_k_whose_maths_are_unknown_gets_no_figure(tmp_path):
    model = tiny("glm_three", tmp_path)
    report = model.validate(engine="vllm", decoding={"k": 6})
    assert (report.exit_code, report.acceptance) == (2, None)
    assert model.validate(engine="vllm", decoding={"k": 4}).exit_code == 1
    with pytest.raises(EaglekitError, match="No current engine is known"):
        model.validate(as_trained=True, decoding={"k": 6})
    assert max(each.k for each in model.validate().acceptance.by_k) == 3


def test_the_default_k_suits_the_modules(tmp_path):
    model = tiny("glm_three", tmp_path).rewritten(
        "two", lambda all: {k: v for k, v in all.items() if ".layers.4." not in k}, num_nextn_predict_layers=2
    )
    report = model.validate()
    assert (report.passed, report.acceptance.k) == (True, 2)
    assert eaglekit.check(model.model, None, engines=["vllm"]).passed
    assert eaglekit.convert(model.model, tmp_path / "out", None).passed


def test_a_broken_head_is_said_to_be(mimo, tmp_path):
    assert Code.NOT_FINITE in codes(mimo.rewritten("nan", scaled("input_proj", torch.nan)).validate())
    for part in ("input_proj", "mtp_layers.0.mlp.up_proj"):
        cut = mimo.rewritten(part, lambda all, part=part: {k: v[:-1] if part in k else v for k, v in all.items()})
        with pytest.raises(EaglekitError, match=r"input_proj|its MTP head"):
            cut.validate()
    assert codes(mimo.validate(draft=tiny("glm", tmp_path / "glm").model)) == {Code.WRONG_TARGET}


def test_a_head_whose_layer_transformers_lacks_is_refused_by_name(tmp_path):
    model = tiny("glm", tmp_path).rewritten("later", model_type="glm5_next_text", head_dim=0)
    assert eaglekit.inspect(model.model).drafter.layout == "GLM-5.3"
    with pytest.raises(EaglekitError, match="residual streams"):
        model.validate()


def test_diagnosis(tmp_path):
    def swapped(tensors):
        return {name: tensor.roll(64, 1) if "eh_proj" in name else tensor for name, tensor in tensors.items()}

    def untrained(tensors):
        noise = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) / 10
        return {name: noise if "eh_proj" in name else tensor for name, tensor in tensors.items()}

    model = tiny("glm", tmp_path, seeded_prompts(12), 32)
    assert model.diagnose().diagnosis.cause is None
    report = model.rewritten("swapped", swapped).diagnose()
    assert (report.diagnosis.cause, codes(report)) == ("misread", {Code.BETTER_READING})
    assert "state_first=true" in report.findings[0].message
    assert report.diagnosis.acceptance_length_after == pytest.approx(
        model.validate().acceptance.acceptance_length, 0.05
    )
    assert model.rewritten("noise", untrained).diagnose().diagnosis.cause == "untrained"
    with pytest.raises(EaglekitError, match="write-recipe"):
        model.diagnose(write_recipe=tmp_path / "repair.yaml")


@pytest.mark.parametrize(("floor", "is_written"), [(1.1, True), (3.9, False)])
def test_a_recipe_grafts_and_gates(mimo, tmp_path, floor, is_written):
    recipe = yaml.safe_load((ROOT / "recipes" / "graft-mtp-head.yaml").read_text()) | {
        "draft": str(mimo.model),
        "target": str(tuned(mimo).model),
        "output": "out",
        "prompts": {"file": str(mimo.prompts.file)},
        "decoding": {"max_new_tokens": 24},
        "gates": {"min_acceptance_length": floor},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    for _ in range(2):
        report = eaglekit.run(tmp_path / "recipe.yaml")
        assert (report.passed, (tmp_path / "out").exists()) == (is_written, is_written)
    if is_written:
        by_engine = [replace(mimo, model=tmp_path / "out").validate(engine=engine) for engine in ("vllm", "sglang")]
        assert counters(report) == counters(min(by_engine, key=lambda each: each.acceptance.acceptance_length))
        assert counters(by_engine[0]) != counters(by_engine[1])
        assert str(tmp_path / "out") in report.next_steps[0].command


def test_an_assistant(tmp_path, mimo):
    gemma = tiny("gemma4", tmp_path / "gemma")
    assert eaglekit.inspect(gemma.draft).drafter.kind == "mtp"
    verdicts = {each.engine: each.verdict for each in eaglekit.check(gemma.draft, gemma.model).engines}
    assert (verdicts["vllm@0.11"], verdicts["vllm@0.36"], verdicts["sglang@1.0"]) == ("will not start", "fine", "fine")
    assert eaglekit.estimate(gemma.draft, gemma.model, acceptance_length=2, k=3).passed
    assert gemma.diagnose().diagnosis.cause is None
    assert codes(eaglekit.check(gemma.draft, mimo.model)) == {Code.WRONG_TARGET}
    with pytest.raises(EaglekitError, match="as it is"):
        eaglekit.convert(gemma.draft, tmp_path / "out", gemma.model, options=Conversion())
    with pytest.raises(EaglekitError, match="Record it again"):
        eaglekit.validate(None, gemma.draft, trace=gemma.record(tmp_path / "trace"), runtime=runtime())

    lacking = replace(gemma, model=gemma.draft).rewritten("lacking", lambda all: dict(list(all.items())[:3]))
    assert codes(gemma.validate(draft=lacking.model)) == {Code.TENSOR_MISSING}
