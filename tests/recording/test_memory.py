"""--max-memory binds the whole run, or the run is refused at once."""

import re
import sys
from dataclasses import replace

import psutil
import pytest
import torch

import eaglekit
from eaglekit import Code, Decoding, EaglekitError, Gates, Prompts
from eaglekit.drafters.spec.footprint import model_footprint
from eaglekit.drafters.spec.target import describe_target
from eaglekit.io.fields import Fields
from eaglekit.io.formats.torch import read_pickle, read_torch
from eaglekit.measure.replay.batch import ReplayBatch
from eaglekit.nn import memory
from eaglekit.nn.device import Placement
from eaglekit.options import Tree, parse_size
from eaglekit.recording.local import LocalTarget
from eaglekit.target.memory import TargetMemory, TokenBytes
from tests.support import measured_heads, processes
from tests.support.drafters import save
from tests.support.sessions import session_of
from tests.support.zoo import CPU, counters, runtime, write_log

PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]))"


def least_of(fix):
    return re.findall(r"--max-memory cpu=([\d.]+[MG]B)", fix)[0]


def widened(pair, folder, size):
    """The drafter with so wide an MLP, in bfloat16."""
    wide = {
        name: torch.zeros([size if each == pair.config["intermediate_size"] else each for each in weight.shape])
        for name, weight in pair.weights.items()
        if ".mlp." in name
    }
    return save(
        folder,
        pair.config | {"intermediate_size": size},
        pair.weights | {name: each.bfloat16() for name, each in wide.items()},
    )


@pytest.fixture
def runs(zoo, pair, tmp_path):
    few = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=8)}
    log = Prompts(file=write_log(tmp_path / "log.jsonl", zoo.trace()), answers="logged")
    return {
        "record": lambda **given: eaglekit.record(pair.target, tmp_path / "t", **few, **given),
        "generated": lambda **given: eaglekit.validate(pair.target, pair.draft, **few, **given),
        "logged": lambda **given: eaglekit.validate(pair.target, pair.draft, prompts=log, **given),
        "live": lambda **given: eaglekit.validate(pair.target, pair.draft, live=True, **few, **given),
        "trace": lambda **given: eaglekit.validate(None, pair.draft, trace=zoo.trace(), **given),
        "stages": lambda **given: eaglekit.validate(
            pair.target, pair.draft, gates=Gates(precision=0.5), **few, **given
        ),
        "draft model": lambda **given: eaglekit.validate(None, pair.target, trace=zoo.trace(), **given),
        "head": lambda **given: measured_heads.tiny("glm", tmp_path).validate(**given),
        "diagnose": lambda **given: eaglekit.diagnose(None, pair.draft, trace=zoo.trace(), **given),
    }


@pytest.mark.parametrize(
    "kind", ["record", "generated", "logged", "live", "trace", "stages", "draft model", "head", "diagnose"]
)
def test_too_low_a_limit_is_refused_before_any_weight_is_loaded(runs, monkeypatch, kind):
    monkeypatch.setattr(LocalTarget, "load", None)
    monkeypatch.setattr(ReplayBatch, "__init__", None)
    with pytest.raises(EaglekitError, match="allows 50 MB on cpu, but this run needs at least") as raised:
        runs[kind](runtime=runtime(max_memory={"cpu": "50MB"}))
    assert raised.value.finding.code is Code.MEMORY_LIMIT


def test_the_drafter_counts_before_the_target_runs(zoo, pair, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "used_bytes", lambda _: 0)
    limited = {"runtime": runtime(max_memory={"cpu": "230MB"})}
    assert zoo.validate(pair, options=limited).passed
    monkeypatch.setattr(LocalTarget, "load", None)
    with pytest.raises(EaglekitError, match="needs at least"):
        zoo.validate(replace(pair, draft=widened(pair, tmp_path / "wide", 50_000)), options=limited)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_least_limit_is_kept_and_is_not_far_off(zoo, pair, tmp_path):
    words = ["validate", widened(pair, tmp_path / "wide", 400_000), "--trace", zoo.trace(True), "--limit", 12]
    words += ["--device", "cpu", "--max-memory"]
    least = least_of(processes.run(*words, "cpu=300MB").stderr)
    done = processes.run(*words, f"cpu={least}", before=PEAK)
    assert "12 requests" in done.stdout
    assert 0.6 < 1024 * int(done.stdout.split()[-1]) / parse_size(least) <= 1


@pytest.fixture
def batches(monkeypatch):
    made, init = [], ReplayBatch.__init__
    monkeypatch.setattr(
        ReplayBatch, "__init__", lambda self, *given, **named: made.append(self) or init(self, *given, **named)
    )
    return made


@pytest.mark.parametrize("decoding", [Decoding(), Decoding(tree=Tree(3, 2, 6))], ids=["chain", "tree"])
def test_a_replay_in_little_memory_counts_the_same(zoo, pair, monkeypatch, batches, decoding):
    def replayed():
        batches.clear()
        return counters(eaglekit.validate(None, pair.draft, trace=zoo.trace(), decoding=decoding, runtime=runtime()))

    expected = replayed()
    assert len(batches) == 1
    monkeypatch.setattr(Placement, "working_bytes", lambda *_, **__: 30_000)
    assert (replayed(), len(batches)) == (expected, 6)


def test_a_diagnosis_in_little_memory_reads_the_states_again(zoo, pair, monkeypatch, batches):
    def diagnosed():
        batches.clear()
        return eaglekit.diagnose(None, pair.draft, trace=zoo.trace(), runtime=runtime()).diagnosis

    expected = diagnosed()
    assert all(batch._keeps for batch in batches)
    monkeypatch.setattr(Placement, "working_bytes", lambda *_, **__: 500_000)
    found = diagnosed()
    assert replace(found, evidence=None) == replace(expected, evidence=None)
    assert found.evidence.state_gain > expected.evidence.state_gain / 2  # slots are shuffled within smaller batches
    assert {bool(batch._hidden_states) for batch in batches if not batch._keeps} == {False}


@pytest.mark.skipif(sys.platform != "linux", reason="pages are dropped only there")
def test_a_pickle_that_has_been_read_does_not_stay_in_memory(tmp_path):
    weight = torch.arange(1 << 23, dtype=torch.float32).view(1024, -1)
    torch.save({"whole": weight, "part": weight[3:5], "transposed": weight[:4].T}, tmp_path / "w.bin")
    tensors, _ = read_pickle(tmp_path / "w.bin", ())
    for name in ("whole", "part", "whole"):
        assert torch.equal(read_torch(tensors[name]), weight[3:5] if name == "part" else weight)
    (mapped,) = [each for each in psutil.Process().memory_maps() if each.path.endswith(f"{tmp_path.name}/w.bin")]
    assert mapped.rss < weight.nbytes / 8
    assert torch.equal(read_torch(tensors["transposed"]), weight[:4].T)


def test_weights_leave_the_reserve_free(target, monkeypatch):
    monkeypatch.setattr(Placement, "free_on", lambda *_: 10**9)
    assert session_of(target).model.is_held
    assert not session_of(target, replace(CPU, reserved=10**9 - 1000)).model.is_held


def test_logits_limit_the_rows_of_a_batch(target, monkeypatch):
    session = session_of(target)
    session.model.footprint = replace(session.model.footprint, vocabulary=250_000)
    monkeypatch.setattr(Placement, "working_bytes", lambda *_, **__: 320_000_000)
    limits = session.generator((1,), 3, 16).limits
    assert (limits.rows, limits.for_verifying(5).rows) == (20, 4)


@pytest.mark.parametrize("room", [10, 999, 1100, 5000, 10**6])
def test_the_most_tokens_that_fit(room):
    each = TokenBytes(kept=3, in_a_pass=7, pass_tokens=100)
    assert each.of(each.most_within(room)) <= room < each.of(each.most_within(room) + 1)


def test_on_a_cpu_a_large_target_stores_its_logged_answers_often():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    target = describe_target("8B", Fields({"model_type": "llama", "vocab_size": 128256, **sizes}))
    on_cpu = TargetMemory(target, model_footprint(target), CPU, 4)
    on_gpu = replace(on_cpu, placement=Placement(torch.device("cuda", 0), torch.bfloat16))
    assert [on_cpu.sweep_tokens(10**12, 10**12, is_held=is_held) for is_held in (True, False)] == [2048, 8192]
    assert on_cpu.sweep_tokens(10**8, 10**8, is_held=False) < 300
    assert on_gpu.sweep_tokens(10**11, 10**12, is_held=False) > 10**6
