"""A recording says beforehand what it takes, and is refused if the disk cannot hold that."""

import json
import os
import shutil

import pytest

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Gates, Prompts
from eaglekit.recording import disk
from eaglekit.recording.local import LocalTarget
from eaglekit.target.encode.encoder import Encoder
from eaglekit.trace.format import read_trace
from tests.support.feature_server import Features, serving_features
from tests.support.mock_hub import COMMIT, mock_hub
from tests.support.zoo import NEW_TOKENS, codes, runtime, write_log, write_prompts

SYSTEM = "you are a careful assistant. " * 2
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


@pytest.fixture
def record(zoo, target, tmp_path):
    usual = {
        "prompts": Prompts(file=zoo.prompts),
        "decoding": Decoding(max_new_tokens=NEW_TOKENS),
        "runtime": runtime(),
    }
    return lambda model=target, **options: eaglekit.record(model, tmp_path / "out/trace", **usual | options)


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """What is written under the test's folder `out` fills it."""

    def resize(size):
        def free(_):
            return size - sum(each.stat().st_size for each in (tmp_path / "out").rglob("*") if each.is_file())

        monkeypatch.setattr(disk, "free_disk_bytes", free)

    return resize


@pytest.fixture
def loads(monkeypatch):
    seen, load = [], LocalTarget.load
    monkeypatch.setattr(LocalTarget, "load", lambda self: seen.append(self) or load(self))
    return seen


@pytest.mark.parametrize(
    "options", [{}, {"features": "int8"}, {"dtype": "bfloat16"}], ids=["exact", "int8", "bfloat16"]
)
def test_the_size_of_logged_answers_is_known(zoo, record, tmp_path, loads, options):
    records = [{"prompt": f"question {index}", "response": "an answer " * index} for index in range(1, 9)]
    log = Prompts(file=write_prompts(tmp_path / "log.jsonl", records), answers="logged", system=SYSTEM)
    given = {"prompts": log, "decoding": Decoding(), "runtime": runtime(**options), "taps": "all"}
    forecast = record(dry_run=True, **given).forecast
    assert (os.listdir(tmp_path), loads, forecast.is_upper_bound) == (["log.jsonl"], [], False)
    assert forecast.trace_bytes == pytest.approx(record(**given).trace.bytes, rel=0.02)
    answers = read_trace(tmp_path / "out/trace").answers
    assert forecast.tokens == sum(each.prompt_tokens + each.output_tokens for each in answers)


def test_generated_answers_lie_between_the_bounds(record, tmp_path):
    records = [{"prompt": "one", "max_tokens": 40}, {"turns": ["two", "three"]}, {"prompt": "a" * 5000}]
    file = write_prompts(tmp_path / "p.jsonl", records)
    given = {"prompts": Prompts(file=file, all_turns=True, skip_long_prompts=True), "decoding": Decoding()}
    forecast, real = record(dry_run=True, **given).forecast, record(**given).trace
    assert (forecast.requests, forecast.is_upper_bound) == (real.requests, True)
    assert forecast.least_trace_bytes < real.bytes < forecast.trace_bytes


def test_answers_that_must_reach_their_own_limits(record, tmp_path):
    records = [{"prompt": f"p{count}", "max_tokens": count, "ignore_eos": True} for count in (5, 30, 90)]
    given = {"prompts": Prompts(file=write_prompts(tmp_path / "p.jsonl", records)), "decoding": Decoding()}
    forecast = record(dry_run=True, taps="all", **given).forecast
    assert not forecast.is_upper_bound
    assert forecast.trace_bytes == pytest.approx(record(taps="all", **given).trace.bytes, rel=0.02)


def test_a_70b_needs_only_its_config_and_tokenizer(cli, target, tmp_path, small_disk):
    folder = shutil.copytree(target, tmp_path / "70b", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | LLAMA_70B))
    ids = [{"prompt_token_ids": [index, *range(99)]} for index in range(500)]
    words = ["record", "--target", folder, "--out", tmp_path / "t", "--max-new-tokens", 900, "--dry-run"]
    words += ["--prompts", write_prompts(tmp_path / "p.jsonl", ids), "--device", "cpu", "--dtype", "bfloat16"]
    small_disk(10**12)
    forecast = cli(*words, "--format", "json").json["forecast"]
    features, tables = 500 * 998 * 4 * 8192 * 2, 2 * 128256 * 8192 * 2
    assert forecast["trace_bytes"] == pytest.approx(features + tables, rel=0.001)
    assert forecast["disk_bytes"] == pytest.approx(2 * features + tables, rel=0.001)
    assert 141e9 < forecast["memory_bytes"] < 170e9
    assert 1.7e9 < forecast["least_memory_bytes"] < 12e9
    small_disk(14 * 10**9)
    result = cli(*words)
    assert (result.code, "at most 37 GB" in result.words, "has 14 GB free" in result.words) == (2, True, True)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_dry_run_downloads_no_weights_and_counts_them(record, target, tmp_path, monkeypatch, weights):
    served = shutil.copytree(target, tmp_path / "served")
    size = (served / "model.safetensors").rename(served / weights).stat().st_size
    local = record(dry_run=True).forecast
    with mock_hub({("org/target", COMMIT): served}, tmp_path / "hub", monkeypatch) as hub:
        remote = record("org/target", dry_run=True).forecast
    assert hub.sent.get(weights, 0) < size / 20
    assert (remote.trace_bytes, remote.disk_bytes) == (local.trace_bytes, local.disk_bytes + size)


def test_it_is_said_before_the_work_and_tokenizes_once(zoo, pair, monkeypatch):
    heard, prompts, prompt = [], [], Encoder._prompt
    monkeypatch.setattr(Encoder, "_prompt", lambda self, *given: prompts.append(given) or prompt(self, *given))
    zoo.validate(pair, options={"progress": lambda label, *_: heard.append(label)})
    assert (heard[0].startswith("The trace of 6 requests will take at most"), heard[1]) == (True, "Loading the target")
    assert len(prompts) == 6


def test_parts_and_trace_must_both_fit(zoo, record, tmp_path, small_disk, loads):
    log = {"prompts": Prompts(file=write_log(tmp_path / "log", zoo.trace()), answers="logged"), "taps": "all"}
    forecast = record(dry_run=True, **log).forecast
    loads.clear()
    small_disk(int(1.5 * forecast.trace_bytes))
    assert codes(record(dry_run=True, **log)) == {Code.BAD_OUTPUT}
    with pytest.raises(EaglekitError, match=f"for its parts and the trace, but the disk of {tmp_path / 'out'} has"):
        record(**log)
    assert (loads, (tmp_path / "out").exists()) == ([], False)
    small_disk(int(1.05 * forecast.disk_bytes))
    assert record(**log).passed


def test_the_cache_and_the_temporary_folder(zoo, pair, tmp_path, monkeypatch, small_disk):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "out"))
    small_disk(1000)
    for cache, remedy in ((True, "EAGLEKIT_CACHE"), (False, "TMPDIR")):
        with pytest.raises(EaglekitError) as raised:
            zoo.validate(pair, options={"runtime": runtime(cache=cache)})
        assert (remedy in raised.value.finding.fix, "the trace" in raised.value.finding.message) == (True, cache)


def test_a_server_is_not_asked_for_what_cannot_be_kept(pair, record, tmp_path, small_disk):
    state = Features(pair.model, tmp_path / "saved", root=str(pair.target))
    small_disk(1000)
    with serving_features(state) as url:
        assert record(server=url, dry_run=True).forecast.requests == 6
        assert not state.prompts
        with pytest.raises(EaglekitError, match="its parts and the trace"):
            record(server=url)
    assert len(state.prompts) == 1  # the one that confirms it


def test_a_limit_that_is_only_a_safeguard(zoo, record, tmp_path, monkeypatch, small_disk):
    """The run begins, stops once its answers prove too long, and later needs room only for the rest."""
    monkeypatch.setattr(disk, "_LONG_ANSWER", 2)
    given = {"prompts": Prompts(file=zoo.many, limit=40), "runtime": runtime(batch_size=4), "taps": "all"}
    forecast = record(dry_run=True, **given).forecast
    small_disk(int(2.3 * forecast.least_trace_bytes))
    with pytest.raises(EaglekitError, match="The 20 requests that are recorded are kept"):
        record(**given)
    small_disk(forecast.disk_bytes)
    assert record(dry_run=True, **given).forecast.disk_bytes < 0.9 * forecast.disk_bytes
    assert record(**given).trace.requests == 40


def test_only_the_stages_that_are_recorded_must_fit(zoo, pair, tmp_path, small_disk):
    texts = [json.loads(line)["prompt"] for line in zoo.many.read_text().splitlines()]
    log = write_prompts(tmp_path / "p.jsonl", ({"prompt": f"{index} {text}"} for index in range(20) for text in texts))
    small_disk(2_000_000)
    with pytest.raises(EaglekitError, match="its parts"):
        zoo.validate(pair, prompts=Prompts(file=log))
    gates = Gates(min_acceptance_length=1.01, stop_early=True)
    assert zoo.validate(pair, prompts=Prompts(file=log), options={"gates": gates}).stopping.prompts < 100
