"""An MTP head's counters: the real engines' where they run its family, and otherwise the naive oracle's."""

import json
import re
from dataclasses import asdict, fields, replace

import pytest
import transformers

from eaglekit import Prompts, Serving, Tree
from eaglekit.drafters.mtp.maths import Maths
from eaglekit.engines import judge
from eaglekit.measure import heads
from eaglekit.recording.trace_file import TraceFile
from eaglekit.target.encode.encoder import Encoder
from eaglekit.target.load.deferred import _Operation
from tests.references.heads import STORED
from tests.support import quantize
from tests.support.heads import MODELS, maths, save_model
from tests.support.heads import smollm2 as trained
from tests.support.heads.oracle import Oracle
from tests.support.images import TinyProcessor, picture
from tests.support.measured_heads import NEW_TOKENS, Tiny, seeded_prompts, tiny, totals
from tests.support.simulated_gpu import simulated_gpus
from tests.support.zoo import STREAMED, assert_mixed, counters, runtime, write_prompts

RECORDS = json.loads(STORED.read_text())
SERVED = {name: case for name, case in RECORDS.items() if "prompts" in case and "fresh" not in case}
del SERVED["step sglang@1.0 k=1"]  # SGLang runs it as described only at a depth of 45
# With each flag, a model whose counters it changes, and the maths that it is flipped in.
FLAGS = {
    "normed_input": ("mimo", {"state_first": True}),
    "state_first": ("glm", {}),
    "zero_first": ("deepseek", {}),
    "last_norm": ("glm", {}),
    "normed_feedback": ("qwen3_next", {}),
    "per_step": ("glm_three", {}),
    "rereads_target": ("glm_three", {"per_step": True}),
    "own_output": ("step", {"per_step": True, "normed_input": False, "normed_feedback": False}),
    "rotates_halves": ("ernie", {"last_norm": False}),
    "shares_indices": ("glm_moe_dsa", {}),
}


def run_by(monkeypatch, flags):
    for module in (heads, judge):
        monkeypatch.setattr(module, "served_maths", lambda _, head, k: Maths(**flags) if k <= 3 else None)
    monkeypatch.setattr(heads, "nearest_maths", heads.served_maths)


def naive(name, model, flags):
    folder = save_model(name, model.model.with_name("oracle"))
    return Oracle(MODELS[name], folder, seeded_prompts(), NEW_TOKENS, 3).counters(maths.Maths(**flags))


@pytest.mark.quick(8)
@pytest.mark.parametrize("name", SERVED)
def test_replay_and_live_give_the_engines_counters(tmp_path, name):
    case = SERVED[name]
    model = tiny(case["model"], tmp_path, case["prompts"], case["new_tokens"])
    for live in (False, True):
        report = model.validate(engine=case["engine"], live=live, decoding={"k": case["k"]})
        assert totals(report) == {"drafts": case["drafts"], "accepted": case["accepted"]}
        assert report.engines[0].verdict == ("unknown" if case["model"] == "step" else "fine")  # it ran with a patch


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", [name for name, case in RECORDS.items() if "fresh" in case])
def test_an_engine_whose_caches_go_stale_is_unknown(tmp_path, name):
    """SGLang comes near enough to be given a figure, but it runs Step as described only at a depth of 45."""
    case = RECORDS[name]
    model = tiny(case["model"], tmp_path, case["prompts"], case["new_tokens"])
    report = model.validate(engine=case["engine"], decoding={"k": case["k"]})
    assert (report.exit_code, report.engines[0].verdict) == (2, "unknown")
    assert totals(report) == case["fresh"] if case["model"] == "mimo_v2" else report.acceptance is None


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.xdist_group("smollm2")
@pytest.mark.parametrize("name", [name for name in RECORDS if name.startswith("smollm2") and "+cpu" not in name])
def test_a_trained_model_gives_the_engines_counters(shared, smollm2, tmp_path, name):
    case, model = RECORDS[name], trained.save_smollm2(tmp_path / "model")
    file = write_prompts(tmp_path / "prompts.jsonl", [{"prompt_token_ids": ids} for ids in trained.prompts()])
    for live in (False, True):
        report = Tiny(model, Prompts(file=file), case["new_tokens"]).validate(engine=case["engine"], live=live)
        assert totals(report) == {"drafts": case["drafts"], "accepted": case["accepted"]}


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", MODELS)
def test_every_family_counts_as_the_oracle_does(tmp_path, monkeypatch, name):
    flags, model = asdict(MODELS[name].maths), tiny(name, tmp_path)
    run_by(monkeypatch, flags)
    replayed = model.validate(as_trained=True)
    assert_mixed(replayed.acceptance)
    assert totals(replayed) == naive(name, model, flags)
    assert counters(model.validate(as_trained=True, live=True)) == counters(replayed)


@pytest.mark.quick(3)
@pytest.mark.parametrize("flag", FLAGS)
def test_a_wrong_flag_changes_the_counters(tmp_path, monkeypatch, flag):
    (name, others), found = FLAGS[flag], []
    model = tiny(name, tmp_path)
    for is_on in (False, True):
        run_by(monkeypatch, others | {flag: is_on})
        found.append(totals(model.validate(as_trained=True)))
        assert found[-1] == naive(name, model, others | {flag: is_on})
    assert found[0] != found[1]


def test_no_flag_goes_untested():
    assert {flag.name for flag in fields(Maths)} == {*FLAGS, "attends_as_first_layer"}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["glm_three", "deepseek", "mimo_v2"])
def test_a_tree_and_other_lengths(tmp_path, monkeypatch, name):
    model = tiny(name, tmp_path)
    run_by(monkeypatch, asdict(MODELS[name].maths))
    as_tree = {"as_trained": True, "decoding": {"tree": Tree(3, 2, 6)}}
    tree, chain = model.validate(**as_tree), model.validate(as_trained=True)
    assert counters(tree) == counters(model.validate(live=True, **as_tree))
    assert tree.acceptance.acceptance_length > chain.acceptance.acceptance_length
    shorter = model.validate(as_trained=True, live=True, decoding={"k": 2})
    assert [each.k for each in chain.acceptance.by_k] == [1, 2, 3]
    assert chain.acceptance.by_k[1].acceptance_length == shorter.acceptance.acceptance_length


@pytest.mark.quick(2)
@pytest.mark.parametrize("method", ["fp8", "W4A16", "NVFP4A16", "gptq", "awq"])
def test_a_quantized_head_is_measured_as_stored(tmp_path, method):
    model = tiny("glm", tmp_path)
    rounded = quantize.quantize(model.model, tmp_path / "quantized", method)
    quantized, unpacked = replace(model, model=tmp_path / "quantized"), model.rewritten("unpacked", lambda _: rounded)
    report = quantized.validate(as_trained=True)
    assert counters(report) == counters(unpacked.validate(as_trained=True))
    assert counters(quantized.validate(as_trained=True, runtime=STREAMED)) == counters(report)
    on_plain_target = [model.validate(draft=each.model, as_trained=True) for each in (quantized, unpacked)]
    assert counters(on_plain_target[0]) == counters(on_plain_target[1])
    assert method == "fp8" or counters(on_plain_target[0]) != counters(model.validate())


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["deepseek", "qwen3_next", "nemotron_h", "minimax_m3"])
def test_experts_that_do_not_fit_are_read_one_at_a_time(tmp_path, monkeypatch, name):
    model = tiny(name, tmp_path)
    trace, dimensions, compute = model.record(tmp_path / "trace"), [], _Operation.compute

    def noting(operation, device):
        result = compute(operation, device)
        dimensions.append(result.dim())
        return result

    monkeypatch.setattr(_Operation, "compute", noting)
    streamed = model.validate(trace=trace, runtime=STREAMED)
    assert 3 not in dimensions
    assert counters(streamed) == counters(model.validate(trace=trace))
    assert 3 in dimensions


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["glm_three", "deepseek_v32", "minimax_m3", "gemma4", "deepseek_v4"])
def test_no_tensor_strays_from_a_gpu(tmp_path, name):
    model = tiny(name, tmp_path, seeded_prompts(2), 8)
    trace = model.record(tmp_path / "trace", drafts=[model.draft])
    with simulated_gpus():
        on_gpu = model.validate(trace=trace, runtime=runtime(device="cuda", dtype="float32"))
    assert counters(on_gpu) == counters(model.validate(trace=trace))


def test_step_runs_without_its_vision_tower(tmp_path):
    whole = tiny("step", tmp_path)
    alone = whole.rewritten("alone", lambda all: {name: all[name] for name in all if not re.search("vi[st]", name)})
    text = json.loads((whole.model / "config.json").read_text())["text_config"]
    (alone.model / "config.json").write_text(json.dumps(text))
    assert counters(alone.validate()) == counters(whole.validate())


def test_older_releases_give_exaones_head_the_attention_of_the_first_layer(tmp_path):
    sliding = tiny("exaone", tmp_path)
    full = sliding.rewritten("full", mtp_layer_types=["full_attention"])
    as_sliding = counters(sliding.validate())
    assert counters(full.validate(engine="vllm@0.26")) == as_sliding != counters(full.validate())


def test_a_head_is_given_the_images(tmp_path, monkeypatch):
    model = tiny("qwen3_5", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.model)
    monkeypatch.setattr(Encoder, "_processor", TinyProcessor("qwen3.5", tokenizer))
    records = [{"prompt": f"see {i}", "image": picture(tmp_path / f"{i}.png", i)} for i in range(4)]
    model = replace(model, prompts=Prompts(file=write_prompts(tmp_path / "images.jsonl", records)))
    trace = model.record(tmp_path / "trace", drafts=[model.model])
    seeing = model.validate(trace=trace)
    assert counters(seeing) == counters(model.validate())
    monkeypatch.setattr(TraceFile, "has_images", False)
    assert counters(seeing) != counters(model.validate(trace=trace))


@pytest.mark.quick(1)
@pytest.mark.parametrize(("name", "dtype"), [("glm_three", "fp8_e5m2"), ("deepseek", "fp8_e5m2"), ("gemma4", "fp8")])
def test_live_and_replay_round_the_cache_alike(tmp_path, name, dtype):
    model, serving = tiny(name, tmp_path), Serving(kv_cache_dtype=dtype)
    assert counters(model.validate(serving=serving)) == counters(model.validate(serving=serving, live=True))


def test_only_vllm_keeps_an_assistant_from_suppressed_tokens(tmp_path):
    model = tiny("gemma4", tmp_path)
    free = [counters(model.validate(engine=engine)) for engine in ("vllm", "sglang")]
    (model.draft / "generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(30))}))
    assert counters(model.validate(engine="sglang")) == free[1]
    assert counters(model.validate()) != free[0]


def test_an_override_of_rope_reaches_the_head(tmp_path):
    model = tiny("glm", tmp_path)
    changes = {"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}
    written = model.rewritten("written", **changes)
    overridden = model.validate(engine="sglang", serving=Serving(hf_overrides=changes))
    assert counters(overridden) == counters(written.validate(engine="sglang"))
    assert counters(overridden) != counters(written.validate(draft=model.model, engine="sglang"))


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_comes_close(tmp_path, name):
    model = tiny(name, tmp_path)
    half = model.validate(runtime=runtime(dtype="bfloat16"), live=True)
    assert half.acceptance.acceptance_length == pytest.approx(half.live.replayed_acceptance_length, rel=0.15)
    assert half.acceptance.acceptance_length == pytest.approx(model.validate().acceptance.acceptance_length, rel=0.3)
