"""On simulated GPUs: which of them a run touches, and what --live charges each side for."""

import time
from types import SimpleNamespace

import pytest

import eaglekit
from eaglekit.measure.live.speculator import Speculator
from eaglekit.target.generate.generator import Generator
from eaglekit.target.generate.rows import CachedRows
from tests.support.simulated_gpu import simulated_gpus
from tests.support.zoo import runtime

TOO_LITTLE = 300_000  # bytes, for half the layers


def on(device, **options):
    return {"runtime": runtime(device=device, dtype="float32", **options)}


@pytest.mark.parametrize(
    ("device", "free_bytes", "limited", "touched"),
    [
        ("cuda:0", 1 << 30, [], {0}),
        ("cuda", 1 << 30, [], {0}),
        ("cuda:1", TOO_LITTLE, [], {1}),
        ("cuda:1", TOO_LITTLE, ["1", "2"], {1, 2}),
        ("cuda", TOO_LITTLE, [], {0, 1, 2}),
    ],
)
def test_another_gpu_is_touched_only_if_it_is_needed_and_allowed(zoo, pair, device, free_bytes, limited, touched):
    options, prompts = on(device, max_memory=dict.fromkeys(limited, "1GB")), eaglekit.Prompts(file=zoo.prompts, limit=1)
    with simulated_gpus(3, free_bytes=free_bytes) as gpus:
        assert zoo.validate(pair, prompts=prompts, options=options, max_new_tokens=3).acceptance
    assert {gpu.index for gpu in gpus.asked | gpus.used} == touched


def test_a_limit_on_an_absent_gpu_is_refused(zoo, pair):
    with simulated_gpus(2), pytest.raises(eaglekit.EaglekitError, match="'cuda:5' is not available"):
        zoo.validate(pair, options=on("cuda", max_memory={"0": "1GB", "5": "1GB"}))


@pytest.fixture
def clock(monkeypatch):
    """A step or a round takes a second. The first of each takes a minute more, and so does every copy to the host."""
    clock = SimpleNamespace(now=0.0, calls=[])

    def charge(owner, name, *, first, later):
        method = getattr(owner, name)

        def charged(*arguments, **options):
            clock.now += later if name in clock.calls else first
            clock.calls.append(name)
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, charged)

    charge(CachedRows, "step", first=61, later=1)
    charge(Speculator, "verify", first=61, later=1)
    charge(Generator, "_recording", first=60, later=60)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize("ends_early", [False, True])
def test_live_charges_each_side_only_for_what_it_counts(zoo, pair, clock, monkeypatch, ends_early):
    length = 11

    def answer_length(_, request, tokens, checked):
        end = min(length, request.sampling.max_new_tokens)
        return end if len(tokens) >= end else None

    monkeypatch.setattr("eaglekit.target.encode.encoder.Encoder.answer_length", answer_length)
    prompts, limit = eaglekit.Prompts(file=zoo.prompts, limit=1), 40 if ends_early else length
    with simulated_gpus():
        report = zoo.validate(pair, prompts=prompts, live=True, options=on("cuda"), max_new_tokens=limit, max_k=3)
    rounds, plain_tokens = report.acceptance.drafts, length + 2  # the last drafts are checked against two more
    assert report.live.seconds == pytest.approx(rounds)
    assert report.live.plain_tokens_per_second == pytest.approx(plain_tokens / (plain_tokens - 1))
    assert (clock.calls.count("verify") > 1 + rounds) == ends_early
