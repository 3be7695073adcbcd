"""A recording checks itself against transformers' own forward pass: faults are caught, and rounding is let be."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Prompts, Serving
from eaglekit.nn import attention, kv_cache
from eaglekit.recording.workers import Workers
from eaglekit.target import fusion, model
from eaglekit.target.check import difference
from eaglekit.target.encode.encoder import Encoder
from eaglekit.target.generate.rows import OwnCacheRows
from eaglekit.trace.format import read_trace
from tests.support import targets
from tests.support.families.shrinking import tiny_model
from tests.support.images import TinyProcessor, picture
from tests.support.zoo import (
    STREAMED,
    assert_is_what_transformers_computes,
    counters,
    finding,
    runtime,
    write_prompts,
)

LENGTHS = (3, 12, 14, 15, 19)


def prompts_of(folder, lengths=LENGTHS, *, logged=False, **fields):
    answer = {"token_ids": [9 + 3 * index % 31 for index in range(10)]} if logged else {}
    asked = ([0, *(6 + (7 * index + length) % 40 for index in range(length - 1))] for length in lengths)
    path = write_prompts(folder / "p.jsonl", ({"prompt_token_ids": ids} | answer | fields for ids in asked))
    return Prompts(file=path, answers="logged") if logged else Prompts(file=path)


def record(target, folder, prompts, new_tokens=10, **options):
    """What the self-check said, if anything; and the trace."""
    options = {"decoding": Decoding(max_new_tokens=new_tokens, k=1, max_k=1), "runtime": runtime()} | options
    report = eaglekit.record(target, folder / "trace", taps="all", prompts=prompts, **options)
    said = [each.message for each in report.findings if each.code is Code.SELF_CHECK]
    return " ".join(said), read_trace(folder / "trace")


def blind_from(monkeypatch, position):
    """Our attention misses the first key, from this query on."""
    sound = kv_cache.within_pattern

    def faulty(visible, pattern, *, queries, keys):
        return sound(visible, pattern, queries=queries, keys=keys) & ((keys > 0) | (queries < position))

    monkeypatch.setattr(kv_cache, "within_pattern", faulty)


def without_window(monkeypatch):
    for module in (kv_cache, attention):
        monkeypatch.setattr(module, "within_pattern", lambda visible, *_, **__: visible)


@pytest.mark.parametrize("how", ["generated", "logged", "streamed"])
def test_a_fault_of_attention_leads_to_the_plain_path(zoo, tmp_path, monkeypatch, how):
    own, target = zoo.target("mistral")
    without_window(monkeypatch)
    where = STREAMED if how == "streamed" else runtime()
    said, trace = record(target, tmp_path, prompts_of(tmp_path, (3, 12), logged=how != "generated"), runtime=where)
    assert "hidden states are off" in said
    assert "recorded again" in said
    assert_is_what_transformers_computes(trace, own)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_rounding_does_not_hide_it(zoo, tmp_path, monkeypatch, options):
    without_window(monkeypatch)
    given = {"runtime": runtime(**options)} if "dtype" in options else {"serving": Serving(**options)}
    assert "recorded again" in record(zoo.target("mistral")[1], tmp_path, prompts_of(tmp_path, (3, 40)), **given)[0]


def test_a_fault_that_only_the_last_wave_shows_discards_the_earlier_ones(zoo, tmp_path, monkeypatch):
    own, target = zoo.target("llama")
    blind_from(monkeypatch, 16)  # which the first wave never reaches
    kept, check = [], difference.difference
    monkeypatch.setattr(
        "eaglekit.target.check.sample.difference",
        lambda *each: kept.append(len(list(tmp_path.rglob("*.part")))) or check(*each),
    )
    prompts = prompts_of(tmp_path, (11, 12, 13, 14, 15, 17))
    said, trace = record(target, tmp_path, prompts, new_tokens=3, runtime=runtime(batch_size=1))
    assert "On prompt 6" in said
    assert kept == [0, 2, 0, 2]
    assert_is_what_transformers_computes(trace, own)


def swapped(join):
    return lambda module, joined, name: join(module, joined[::-1] if name == "gate_up_proj" else joined, name)


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("_join", swapped(fusion._join)),
        ("_fused_norm", lambda module, _, eps, inputs: torch.rms_norm(inputs, module.weight.shape, None, eps)),
        ("_rotated", lambda heads, cos, sin: heads),
    ],
)
def test_a_fault_of_fusion(zoo, tmp_path, monkeypatch, name, fault):
    own, target = zoo.target("llama")
    monkeypatch.setattr(fusion, "_agree", lambda *_: True)
    monkeypatch.setattr(fusion, name, fault)
    said, trace = record(target, tmp_path, prompts_of(tmp_path, (3, 12)), new_tokens=3)
    assert "recorded again" in said
    assert_is_what_transformers_computes(trace, own)


def test_padding_that_leaks_into_a_recurrent_state(zoo, tmp_path, monkeypatch):
    own, target = zoo.target("hybrid")
    monkeypatch.setattr(f"{type(own).__module__}.apply_mask_to_padding_states", lambda states, _: states)
    monkeypatch.setattr(OwnCacheRows, "_ignores_padding", True)
    said, trace = record(target, tmp_path, prompts_of(tmp_path, (3, 12)), new_tokens=3)
    assert "recorded again" in said
    assert_is_what_transformers_computes(trace, own)


@pytest.mark.slow
def test_padding_that_moves_sparse_blocks_in_neither_the_shortest_nor_the_longest(tmp_path, monkeypatch):
    tiny_model("minimax_m3_vl_text", tmp_path / "target")
    monkeypatch.setattr(model.TargetModel, "attends_by_blocks", False)
    said, _ = record(tmp_path / "target", tmp_path, prompts_of(tmp_path, (4, 29, 32)), new_tokens=2)
    assert "On prompt 2" in said


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("scale", "fields"), [(-1, {}), (0.9, {"temperature": 1, "top_k": 20}), (1.1, {"temperature": 0.7})], ids=str
)
def test_wrong_logits_beside_right_hidden_states(target, tmp_path, monkeypatch, scale, fields):
    monkeypatch.setattr(model, "scaled_logits", lambda logits, _: scale * logits)
    said, _ = record(target, tmp_path, prompts_of(tmp_path, (3, 12), **fields))
    assert "tokens are not what its logits give" in said


def test_a_request_with_images_is_checked_whatever_its_length(zoo, tmp_path, monkeypatch):
    target = zoo.target("qwen2.5-vl")[1]
    processor = TinyProcessor("qwen2.5-vl", transformers.AutoTokenizer.from_pretrained(target))
    monkeypatch.setattr(Encoder, "_processor", processor)
    records = [{"prompt": "a"}, {"prompt": "see", "image": picture(tmp_path / "a.png")}, {"prompt": "a" * 40}]
    prompts = Prompts(file=write_prompts(tmp_path / "p.jsonl", records))
    assert record(target, tmp_path, prompts, 6, runtime=runtime(dtype="bfloat16"))[0] == ""
    monkeypatch.setattr("eaglekit.target.generate.prefill._position_shift", lambda _: 0)
    assert "On prompt 2" in record(target, tmp_path, prompts, 6, overwrite=True)[0]


@pytest.mark.slow
def test_a_rope_that_changes_with_the_longest_row_of_a_batch(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    own = targets.make_target("phi3", tmp_path / "target", rope_parameters=rope, original_max_position_embeddings=16)
    said, trace = record(tmp_path / "target", tmp_path, prompts_of(tmp_path, (3, 30)), new_tokens=4)
    assert "recorded again" in said
    assert_is_what_transformers_computes(trace, own)


def test_a_difference_on_the_plain_path_too_stops_the_run_and_leaves_nothing(zoo, pair, tmp_path, monkeypatch):
    blind_from(monkeypatch, 1)
    step = OwnCacheRows.step
    monkeypatch.setattr(OwnCacheRows, "step", lambda self, tokens: step(self, tokens + 1))
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "cache"))
    with pytest.raises(EaglekitError, match="one request at a time") as raised:
        zoo.validate(pair, prompts=prompts_of(tmp_path, (3,)), options={"runtime": runtime(cache=True)})
    assert raised.value.finding.code is Code.SELF_CHECK
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size] == []


def test_validate_reports_the_plain_paths_figure_and_live_stops(zoo, pair, tmp_path, monkeypatch):
    prompts = prompts_of(tmp_path, (5, 12))
    expected = counters(zoo.validate(pair, prompts=prompts, max_new_tokens=8))
    monkeypatch.setattr(fusion, "_join", swapped(fusion._join))
    report = zoo.validate(pair, prompts=prompts, max_new_tokens=8)
    assert (counters(report), finding(report, Code.SELF_CHECK).severity) == (expected, "warning")
    with pytest.raises(EaglekitError, match="Leave out --live"):
        zoo.validate(pair, prompts=prompts, live=True, max_new_tokens=8)


def test_a_draft_model_is_checked_too(zoo, pair, monkeypatch):
    without_window(monkeypatch)
    with pytest.raises(EaglekitError, match=r"draft model .* differs from transformers"):
        zoo.validate(replace(pair, draft=zoo.target("mistral")[1]), max_new_tokens=4)


def test_every_worker_starts_again_if_one_finds_a_difference(target, tmp_path, monkeypatch):
    of_another = iter(["Another worker's differs."])
    gather = Workers.gather
    monkeypatch.setattr(
        Workers, "gather", lambda self, own: [own, next(of_another, None)] if own is None else gather(self, own)
    )
    said, _ = record(target, tmp_path, prompts_of(tmp_path, (3,)), new_tokens=2)
    assert said.startswith("Another worker's differs. All was recorded again")


REQUESTS = [
    {"temperature": 1, "top_p": 0.5},
    {"temperature": 0.6, "top_k": 3, "min_p": 0.2, "repetition_penalty": 1.5},
    {"frequency_penalty": 1.0, "presence_penalty": 0.5, "logit_bias": {"9": 4}, "min_tokens": 8},
    {"temperature": 1, "structured_outputs": {"regex": "[a-k]{5,9}[0-9]+"}},
]


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("family", "dtype", "cache_dtype", "fields"),
    [
        (family, dtype, cache_dtype, REQUESTS[index % 4])
        for index, family in enumerate(["llama", "qwen3-moe", "deepseek", "nemotron-h", "llama4", "gpt-oss"])
        for dtype, cache_dtype in [("bfloat16", None), ("float16", None), ("float32", "fp8")]
    ],
    ids=str,
)
def test_rounding_is_no_difference(zoo, tmp_path, family, dtype, cache_dtype, fields):
    options = {"runtime": runtime(dtype=dtype), "serving": Serving(kv_cache_dtype=cache_dtype or "auto")}
    assert record(zoo.target(family)[1], tmp_path, prompts_of(tmp_path, (3, 40), **fields), 16, **options)[0] == ""


def test_a_router_at_a_tie_is_no_difference(tmp_path, monkeypatch):
    """Two experts' scores differ by less than rounding, at every token."""
    targets.make_target("qwen3-moe", tmp_path / "target")
    weights = {name: each.clone() for name, each in load_file(tmp_path / "target/model.safetensors").items()}
    router = weights["model.layers.3.mlp.gate.weight"]
    router[1] = router[0] + 1e-7 * torch.randn_like(router[0])
    save_file(weights, tmp_path / "target/model.safetensors", {"format": "pt"})
    errors, judge = [], difference._state_difference
    monkeypatch.setattr(difference, "_state_difference", lambda *each: errors.append(each[1].max()) or judge(*each))
    assert record(tmp_path / "target", tmp_path, prompts_of(tmp_path, (3, 60)))[0] == ""
    assert max(errors) > 1e-3  # another expert was taken


def passes_of(monkeypatch, room):
    """The tokens in each of the reference's passes."""
    sizes, read = [], model.TargetModel.read_as_it_is
    monkeypatch.setattr(model.TargetModel, "spare_bytes", lambda *_: room)
    monkeypatch.setattr(
        model.TargetModel,
        "read_as_it_is",
        lambda self, inputs: sizes.append(inputs["input_ids"].shape[1]) or read(self, inputs),
    )
    return sizes


@pytest.mark.quick(1)
@pytest.mark.parametrize("family", ["gpt-oss", "llama4", "deepseek", "gemma4"])
def test_with_little_memory_a_long_prompt_is_checked_in_chunks_to_its_end(zoo, tmp_path, monkeypatch, family):
    sizes, prompts = passes_of(monkeypatch, 600_000), prompts_of(tmp_path, (150,))
    assert record(zoo.target(family)[1], tmp_path, prompts, new_tokens=2)[0] == ""
    assert (max(sizes), sum(sizes)) == (32, 151)
    if family == "gpt-oss":
        blind_from(monkeypatch, 140)
        assert "from token 14" in record(zoo.target(family)[1], tmp_path, prompts, new_tokens=3, overwrite=True)[0]


def test_a_logged_request_whose_cache_would_not_fit_is_checked_in_part_and_says_so(zoo, tmp_path, monkeypatch):
    sizes = passes_of(monkeypatch, 200_000)
    said, _ = record(zoo.target("mistral")[1], tmp_path, prompts_of(tmp_path, (150,), logged=True))
    assert (said, sum(sizes)) == ("Only the first 97 tokens of prompt 1 were checked, for want of memory.", 97)


def test_a_family_that_rotates_in_float32_runs_in_bfloat16(tmp_path):
    tiny_model("olmo", tmp_path / "target")
    said, _ = record(tmp_path / "target", tmp_path, prompts_of(tmp_path, (5,)), 2, runtime=runtime(dtype="bfloat16"))
    assert said == ""
