"""Traces: bound to what they were recorded from, replayed without the target, cached, resumed and shared out."""

import errno
import json
import os
import shutil

import pytest
from safetensors import safe_open

import eaglekit
from eaglekit import Decoding, EaglekitError, Prompts
from eaglekit.drafters.load import ModelLoader
from eaglekit.target.generate.generator import Generator
from eaglekit.trace.cache import list_traces
from eaglekit.trace.format import read_trace
from tests.support import processes, targets
from tests.support.drafters import random_drafter, save
from tests.support.layouts import target_config
from tests.support.zoo import NEW_TOKENS, codes, counters, runtime


@pytest.fixture
def record(zoo, target):
    def run(out, **options):
        defaults = {
            "prompts": Prompts(file=zoo.prompts),
            "decoding": Decoding(max_new_tokens=NEW_TOKENS),
            "runtime": runtime(),
        }
        return eaglekit.record(target, out, **defaults | options)

    return run


def test_replay_needs_no_target_no_network_and_no_transformers(zoo, tmp_path):
    pair = zoo.pair("llama", "eagle1")
    copy = shutil.copytree(pair.target, tmp_path / "target")
    eaglekit.record(
        copy,
        tmp_path / "trace",
        prompts=Prompts(file=zoo.prompts),
        decoding=Decoding(max_new_tokens=NEW_TOKENS),
        runtime=runtime(),
    )
    shutil.rmtree(copy)
    blocked = "import sys; sys.modules['transformers'] = sys.modules['huggingface_hub'] = None"
    done = processes.run(
        "validate",
        "--trace",
        tmp_path / "trace",
        "--draft",
        pair.draft,
        "--format",
        "json",
        "--device",
        "cpu",
        before=blocked,
    )
    assert json.loads(done.stdout)["acceptance"] == zoo.validate(pair).to_dict()["acceptance"]
    with safe_open(tmp_path / "trace", "pt") as file:
        assert json.loads(file.metadata()["eaglekit.trace"])["version"] == 2


def test_mismatches_are_refused_by_name(cli, zoo, pair, record, tmp_path):
    record(trace := tmp_path / "trace", drafts=[pair.draft], decoding=Decoding(max_new_tokens=8, max_k=3))
    targets.make_target("llama", tmp_path / "tuned", seed=1)
    targets.save_tokenizer(shutil.copytree(pair.target, tmp_path / "templated"), template="{{ messages[0].content }}")
    other = save(tmp_path / "other", *random_drafter("other-taps"))
    same = (
        "--target",
        shutil.copytree(pair.target, tmp_path / "moved"),
        "--prompts",
        zoo.prompts,
        "--max-new-tokens",
        8,
    )
    assert cli("validate", "--trace", trace, "--draft", pair.draft, *same).code == 0
    for flags, named in [
        (("--target", tmp_path / "tuned"), "match the target"),
        (("--target", target_config(tmp_path / "bare", pair.target, rms_norm_eps=0.1)), "match the target"),
        (("--target", tmp_path / "templated"), "match the tokenizer"),
        (("--prompts", zoo.many), "match the prompts"),
        (("--limit", 7), "match the prompts"),
        (("--max-new-tokens", 9), "max_new_tokens"),
        (("--temperature", 0.5), "temperature"),
        (("--system", "be brief"), "system"),
        (("-k", 4), "--max-k 4"),
        (("--taps", "1,4,5"), "reads layers 1, which the trace lacks"),
    ]:
        result = cli("validate", "--trace", trace, "--draft", pair.draft, *flags)
        assert (result.code, "EK007" in result.err, named in result.err) == (2, True, True), result.err
    ranked = eaglekit.validate(None, [other, pair.draft], trace=trace)
    assert [report.exit_code for report in ranked.reports] == [0, 2]
    assert len(eaglekit.validate(None, pair.draft, trace=trace, prompts=Prompts(limit=2)).acceptance.requests) == 2


def test_the_recorded_layers_are_the_users_choice(cli, zoo, pair, tmp_path):
    common = (
        "record",
        "--target",
        pair.target,
        "--prompts",
        zoo.prompts,
        "--max-new-tokens",
        4,
        "--out",
        tmp_path / "t",
    )
    for flags, kept in [
        ((), (-1, 2, 4, 5)),
        (("--taps", "0,final"), (-1, 0)),
        (("--draft", pair.draft, "--taps", "8"), (2, 4, 5, 8)),
    ]:
        assert cli(*common, *flags, "--overwrite").code == 0
        assert read_trace(tmp_path / "t").layer_ids == kept
    assert cli(*common, "--taps", "9").code == 2
    (tmp_path / "t").write_text("my notes")
    assert (cli(*common).code, (tmp_path / "t").read_text()) == (2, "my notes")


def test_several_drafters_are_ranked_with_the_best_k(cli, zoo, pair, tmp_path):
    drafts = [save(tmp_path / "random", *random_drafter()), pair.draft, tmp_path / "absent"]
    flags = [word for draft in drafts for word in ("--draft", draft)]
    result = cli("validate", "--trace", zoo.trace(), *flags, "--draft-cost", 0.3, "--format", "json")
    assert result.code == 1
    assert [report["name"] for report in result.json["reports"]] == [str(drafts[i]) for i in (1, 0, 2)]
    acceptance = result.json["acceptance"]
    speedups = [chain["acceptance_length"] / (1 + 0.3 * chain["k"]) for chain in acceptance["by_k"]]
    assert acceptance["best_k"] == 1 + speedups.index(max(speedups)) < 5


def test_the_cache(cli, zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    cached = {"runtime": runtime(cache=True)}
    first, second = zoo.validate(pair, options=cached), zoo.validate(pair, k=2, options=cached)
    assert (first.trace.reused, second.trace.reused) == (False, True)
    widened = zoo.validate(zoo.pair("llama", "eagle1"), k=6, options=cached).trace
    assert (widened.reused, widened.boundaries, widened.max_k) == (False, (-1, 2, 4, 5), 6)
    os.truncate(widened.path, 1000)
    assert counters(zoo.validate(pair, options=cached)) == counters(first)

    monkeypatch.setenv("EAGLEKIT_CACHE_LIMIT", str(int(1.5 * first.trace.bytes)))
    newest = zoo.validate(pair, max_new_tokens=20, options=cached).trace
    assert [trace["path"] for trace in cli("cache", "list", "--format", "json").json["traces"]] == [newest.path]
    assert "Removed 1" in cli("cache", "clear").out
    assert list_traces() == []

    (tmp_path / "file").touch()
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path / "file"))
    assert counters(zoo.validate(pair, options=cached)) == counters(first)


def test_a_cached_trace_that_is_being_read_serves_another_run(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    first, others = zoo.validate(pair, options={"runtime": runtime(cache=True)}), []
    flags = ("--prompts", zoo.prompts, "--max-new-tokens", NEW_TOKENS, "--device", "cpu", "--format", "json")

    def start_another(*_):
        if not others:
            others.append(processes.run("validate", pair.draft, "--target", pair.target, *flags, timeout=120))

    assert zoo.validate(pair, options={"runtime": runtime(cache=True), "progress": start_another}).trace.reused
    second = json.loads(others[0].stdout)
    assert (second["trace"]["reused"], second["trace"]["path"]) == (True, first.trace.path)


def test_an_error_while_a_cached_trace_is_open_keeps_its_own_cause(cli, zoo, pair, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    monkeypatch.delenv("EAGLEKIT_DEBUG")
    monkeypatch.setattr(ModelLoader, "load", fail)
    result = cli("validate", pair.draft, "--target", pair.target, "--prompts", zoo.prompts, "--max-new-tokens", 4)
    assert (result.code, os.strerror(errno.EIO) in result.text, "space" in result.text) == (2, True, False)


def test_an_interrupted_recording_resumes(record, tmp_path, monkeypatch):
    record(tmp_path / "whole", runtime=runtime(batch_size=2))
    batches, generate = [], Generator.generate

    def interrupted(self, requests, advanced):
        batches.append(requests)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return generate(self, requests, advanced)

    monkeypatch.setattr(Generator, "generate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        record(tmp_path / "resumed", runtime=runtime(batch_size=2))
    assert not (tmp_path / "resumed").exists()
    assert not record(tmp_path / "resumed", runtime=runtime(batch_size=2)).trace.reused
    assert record(tmp_path / "resumed").trace.reused
    assert list(map(len, batches)) == [2, 4, 4]
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["resumed", "whole"]


def test_a_damaged_or_newer_trace(zoo, tmp_path):
    whole = zoo.trace().read_bytes()
    for old, new, said in [
        (b'version\\": 2', b'version\\": 9', "Upgrade"),
        (b'max_k\\": 5', b'max_k\\": 6', "damaged"),
    ]:
        (tmp_path / "t").write_bytes(whole.replace(old, new, 1))
        with pytest.raises(EaglekitError, match=said):
            read_trace(tmp_path / "t")


def test_a_run_that_measured_nothing_never_passes(zoo, pair):
    for live in (False, True):
        report = zoo.validate(pair, max_new_tokens=1, live=live)
        assert (report.exit_code, report.acceptance, codes(report)) == (2, None, {eaglekit.Code.UNDECIDED})
