"""`record --server`, against a stand-in. tests/engines/real/test_servers.py runs it against real vLLM."""

import json
import shlex
import shutil
import signal
import subprocess
from dataclasses import replace

import pytest

import eaglekit
from eaglekit import Decoding, EaglekitError, Gates, Prompts
from eaglekit.trace.format import read_trace
from tests.support import processes, targets
from tests.support.feature_server import Features, serving_features
from tests.support.zoo import NEW_TOKENS, assert_mixed, counters, runtime, write_log, write_prompts


@pytest.fixture
def state(pair, tmp_path):
    return Features(pair.model, tmp_path / "saved", root=str(pair.target))


def through(state, target, path, prompts, **options):
    options = {"decoding": Decoding(max_new_tokens=NEW_TOKENS), "runtime": runtime()} | options
    with serving_features(state) as url:
        return eaglekit.record(target, path, server=url, prompts=prompts, **options)


def replayed(pair, path, **options):
    return eaglekit.validate(None, pair.draft, trace=path, runtime=runtime(), **options)


def test_the_trace_is_the_local_targets(zoo, pair, state, tmp_path):
    prompts = Prompts(file=zoo.many, limit=12)
    assert through(state, pair.target, tmp_path / "t", prompts).findings == ()
    assert (state.most_at_once > 1, list(state.folder.iterdir())) == (True, [])
    local = zoo.validate(pair, prompts=prompts)
    assert any(request.output_tokens < NEW_TOKENS for request in local.acceptance.requests)  # some stop early
    (tmp_path / "base.json").write_text(eaglekit.render(local, "json"))
    report = replayed(pair, tmp_path / "t", gates=Gates(baseline=tmp_path / "base.json"))
    assert_mixed(report.acceptance)
    assert (counters(report), report.baseline.outcome) == (counters(local), "passed")
    assert counters(eaglekit.diagnose(None, pair.draft, trace=tmp_path / "t")) == counters(local)


@pytest.mark.quick(1)
@pytest.mark.parametrize("family", ["llama", "gemma3", "phi"])
def test_the_final_norm_is_the_familys_own(zoo, tmp_path, family):
    pair = zoo.pair(family, "eagle1")
    state, prompts = Features(pair.model, tmp_path / "saved", root=str(pair.target)), Prompts(file=zoo.prompts, limit=3)
    through(state, pair.target, tmp_path / "t", prompts, drafts=[pair.draft])
    assert counters(replayed(pair, tmp_path / "t")) == counters(zoo.validate(pair, prompts=prompts))


def test_turns_and_prompts_beyond_the_servers_context(zoo, pair, state, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", [{"turns": ["one", "two"]}, {"turns": ["a" * 190]}])
    prompts = Prompts(file=file, all_turns=True)
    with pytest.raises(EaglekitError, match="Prompt 2 has 196 tokens"):
        through(state, pair.target, tmp_path / "t", prompts)
    assert through(state, pair.target, tmp_path / "t", replace(prompts, skip_long_prompts=True)).answers.skipped == 1
    assert counters(replayed(pair, tmp_path / "t")) == counters(zoo.validate(pair, prompts=prompts))[:2]


def test_logged_answers(zoo, pair, state, tmp_path):
    log = Prompts(file=write_log(tmp_path / "log.jsonl", zoo.trace()), answers="logged")
    assert through(state, pair.target, tmp_path / "t", log, decoding=Decoding()).answers.fit.likeliest_share == 1
    assert counters(replayed(pair, tmp_path / "t")) == counters(zoo.validate(pair, prompts=log))


def test_it_resumes(zoo, pair, state, tmp_path):
    prompts, one_by_one = Prompts(file=zoo.prompts), runtime(batch_size=1)
    state.answers_left = 5
    with pytest.raises(EaglekitError, match="answered 500"):
        through(state, pair.target, tmp_path / "t", prompts, runtime=one_by_one)
    assert (list(state.folder.iterdir()), (tmp_path / "t").exists()) == ([], False)
    state.answers_left = 99
    through(state, pair.target, tmp_path / "t", prompts)
    assert state.prompts.count(read_trace(tmp_path / "t").recordings[0].prompt_ids()) == 1
    assert counters(replayed(pair, tmp_path / "t")) == counters(zoo.validate(pair))


def test_without_a_server_its_command_is_printed(cli, pair, tmp_path):
    flags = ["--server", "http://127.0.0.1:1", "--out", tmp_path / "t", "--taps", "1,3", "--dtype", "float32"]
    result = cli("record", "--target", pair.target, *flags)
    words = shlex.split(result.err.partition("Start it with: ")[2])
    assert (result.code, words[:3], words[-2:]) == (2, ["vllm", "serve", str(pair.target)], ["--dtype", "float32"])
    speculation = json.loads(words[words.index("--speculative-config") + 1])
    assert speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 3, 8]


def refusal(state, pair, tmp_path, **options):
    with pytest.raises(EaglekitError) as raised:
        through(state, pair.target, tmp_path / "t", Prompts(limit=1), **options)
    assert (list(state.folder.iterdir()), (tmp_path / "t").exists()) == ([], False)
    assert raised.value.finding.fix.startswith("Start it with: vllm serve")
    return raised.value.finding.message


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"name": "features-at-1-3-7-8", "layer_ids": (1, 3, 7, 8)}, "other layers: 1, 3, 7, 8, not 2, 4, 5, 8"),
        ({"layer_ids": (2, 8)}, "other layers: 2 of them"),
        ({"name": "x"}, "does not say which layers"),
        ({"root": "tuned/llama"}, "it serves tuned/llama"),
        ({"root": "org/another"}, "it serves org/another"),
    ],
    ids=str,
)
def test_another_server_is_refused(pair, state, tmp_path, change, said):
    assert said in refusal(replace(state, **change), pair, tmp_path)


def test_another_head_is_noticed(pair, state, tmp_path):
    other = replace(state, model=targets.make_target("llama", tmp_path / "other", seed=1))
    assert "do not follow from its last hidden states" in refusal(other, pair, tmp_path)


def test_another_model_under_the_same_name(pair, state, tmp_path):
    wider = replace(state, model=targets.make_target("llama", tmp_path / "wider", hidden_size=64))
    assert "its hidden states are 64 wide" in refusal(wider, pair, tmp_path)
    assert "computes in float32, not bfloat16" in refusal(state, pair, tmp_path, runtime=runtime(dtype="bfloat16"))


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("eaglekit.recording.server.connection._RETRY_PAUSES", (0, 0))


@pytest.mark.quick(2)
@pytest.mark.parametrize("fault", [429, 503, "dropped", "abort"])
def test_a_passing_fault_is_retried_and_leaves_no_mark(zoo, pair, state, tmp_path, fault):
    prompts = Prompts(file=zoo.prompts, limit=3)
    through(replace(state, faults={3: fault}), pair.target, tmp_path / "t", prompts)
    local = eaglekit.validate(None, pair.draft, trace=zoo.trace(), prompts=Prompts(limit=3))
    assert counters(replayed(pair, tmp_path / "t")) == counters(local)
    assert list(state.folder.iterdir()) == []


def test_a_server_that_stays_busy_ends_the_run(pair, state, tmp_path, no_pauses):
    busy = replace(state, faults=dict.fromkeys(range(2, 5), 429))
    with pytest.raises(EaglekitError, match="answered 429"):
        through(busy, pair.target, tmp_path / "t", Prompts(limit=1))


def test_a_bad_token_id_is_refused_and_does_not_spoil_resuming(zoo, pair, state, tmp_path):
    prompts = Prompts(file=zoo.prompts, limit=3)
    with pytest.raises(EaglekitError, match="token id outside"):
        through(replace(state, faults={3: "bad id"}), pair.target, tmp_path / "t", prompts)
    assert through(state, pair.target, tmp_path / "t", prompts).trace.requests == 3


@pytest.mark.slow
def test_a_signal_ends_a_run_whose_server_hangs(pair, state, tmp_path):
    hung = replace(state, faults={2: "hang"})
    with serving_features(hung) as url:
        words = ("record", "--target", pair.target, "--limit", 1, "--max-new-tokens", 2, "--out", tmp_path / "t")
        program = subprocess.Popen(processes.command(*words, "--server", url), env=processes.environment())
        try:
            assert hung.is_hanging.wait(120)
            program.terminate()
            assert program.wait(20) == 128 + signal.SIGTERM
        finally:
            hung.released.set()
            program.kill()
    assert not (tmp_path / "t").exists()


def test_a_servers_trace_is_not_taken_for_the_local_targets(pair, state, tmp_path):
    through(state, pair.target, tmp_path / "t", Prompts(limit=1))
    options = {"prompts": Prompts(limit=1), "decoding": Decoding(max_new_tokens=NEW_TOKENS), "runtime": runtime()}
    assert not eaglekit.record(pair.target, tmp_path / "t", overwrite=True, **options).trace.reused


def test_only_the_file_of_this_very_request_is_removed(pair, state, tmp_path):
    state.stated_path = shutil.copy(pair.draft / "model.safetensors", tmp_path / "mine.safetensors")
    with pytest.raises(EaglekitError, match="cannot be read here"):
        through(state, pair.target, tmp_path / "t", Prompts(limit=1))
    (tmp_path / "mine.safetensors.lock").touch()
    with pytest.raises(EaglekitError, match="does not hold the hidden states of this request"):
        through(state, pair.target, tmp_path / "t", Prompts(limit=1))
    assert state.stated_path.exists()
