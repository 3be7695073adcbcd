"""Is a drafter worth serving, and at which k?"""

import json
import shlex
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eaglekit
from eaglekit import Code, Conversion, Decoding, EaglekitError, Gates, Serving, Tree
from eaglekit.drafters.model import DraftModel
from eaglekit.drafters.spec.cost import DraftCost
from eaglekit.io.formats.checkpoint import MANIFEST
from eaglekit.measure.estimate import Estimator
from eaglekit.measure.gpus import choose_hardware
from eaglekit.measure.live.speculator import Speculator
from eaglekit.measure.roofline import Round, Server
from eaglekit.target.model import TargetModel
from eaglekit.trace.format import read_trace
from tests.support.large import LARGE
from tests.support.zoo import codes, runtime


def validated(zoo, pair, gates=None, serving=None, **decoding):
    return eaglekit.validate(
        None,
        pair.draft,
        trace=zoo.trace(),
        decoding=Decoding(**decoding),
        gates=gates or Gates(),
        serving=serving or Serving(),
    )


def test_for_a_tiny_target_no_speed_up_is_claimed_and_a_floor_is_undecided(zoo, pair):
    report = validated(zoo, pair)
    acceptance, estimate = report.acceptance, report.estimate
    assert report.passed and "fitted to" in estimate.no_claim
    assert {estimate.speedup, acceptance.speedup, acceptance.best_k, *(each.speedup for each in acceptance.by_k)} == {
        None
    }
    assert "times the speed" not in eaglekit.render(report)
    assert '"num_speculative_tokens": 3' in report.next_steps[0].command
    gated = validated(zoo, pair, gates=Gates(min_speedup=1.01))
    assert (gated.exit_code, codes(gated)) == (2, {Code.UNDECIDED})


def test_the_estimate_has_the_traces_lengths_and_names_its_gpu(zoo, pair, as_if_large):
    report = validated(zoo, pair, serving=Serving(gpu="a100", tensor_parallel=2, concurrency=12))
    estimate, answers = report.estimate, read_trace(zoo.trace()).answers
    assert estimate.prompt_tokens == fmean(each.prompt_tokens for each in answers)
    assert estimate.answer_tokens == fmean(each.output_tokens for each in answers)
    (asked,) = (load for load in estimate.by_load if load.concurrency == 12)
    assert (
        asked.low
        < asked.speedup
        == estimate.speedup
        == max(each.speedup for each in report.acceptance.by_k)
        < asked.high
    )
    assert report.acceptance.best_k == asked.best_k == estimate.best_k
    assert "12 requests on 2 x A100" in eaglekit.render(report)
    assert eaglekit.render(report, "html").count("<circle") == len(estimate.by_load)
    assert "--tensor-parallel-size 2" in report.next_steps[0].command


def test_an_unknown_gpu_is_refused_before_any_work(pair, monkeypatch):
    monkeypatch.setattr("eaglekit.recording.local.LocalTarget.load", None)
    with pytest.raises(EaglekitError, match="h100"):
        eaglekit.validate(pair.target, pair.draft, serving=Serving(gpu="abacus"))


def test_the_floor_is_held_at_the_stated_load(zoo, pair, as_if_large):
    alone = validated(zoo, pair).estimate.speedup
    assert validated(zoo, pair, gates=Gates(min_speedup=alone - 0.01)).passed
    for floor, concurrency in ((alone + 0.01, None), (alone - 0.01, 256)):
        failed = validated(zoo, pair, gates=Gates(min_speedup=floor), serving=Serving(concurrency=concurrency))
        assert (failed.exit_code, codes(failed)) == (1, {Code.BELOW_FLOOR})
    assert codes(validated(zoo, pair, draft_cost=0.9, gates=Gates(min_speedup=1.01))) == {Code.BELOW_FLOOR}


def test_the_launch_commands_change_k_with_the_load(zoo, pair, as_if_large, tmp_path):
    engines = Conversion(engines=("vllm", "sglang"))
    eaglekit.convert(pair.draft, tmp_path / "out", pair.target, options=engines)
    report = eaglekit.validate(None, tmp_path / "out", trace=zoo.trace())
    estimate, launches = report.estimate, {each.engine: each.launch for each in report.engines}
    schedule, most = [list(each) for each in estimate.schedule], max(k for *_, k in estimate.schedule)
    assert schedule[-1] == [estimate.stops_paying_at, 256, 0]
    assert (
        f'"num_speculative_tokens": {most}, "num_speculative_tokens_per_batch_size": {schedule}'
        in launches["vllm@0.36"]
    )
    assert f'"num_speculative_tokens": {estimate.best_k}}}' in launches["vllm@0.22"]
    writing, serving = map(shlex.split, launches["sglang@1.0"].split(" && "))
    assert json.loads(writing[2]) == {str(first): {"candidate_steps": [k]} for first, _, k in schedule}
    assert serving[serving.index("--speculative-adaptive-config") + 1] == writing[-1]


@given(st.floats(0.05, 0.95), st.sampled_from(["h100", "h20", "l4"]), st.integers(1, 8000), st.integers(1, 600))
def test_a_schedule_covers_every_load_and_never_slows_one_down(rate, gpu, prompt_tokens, concurrency):
    server = Server(LARGE, choose_hardware(LARGE, gpu, None), prompt_tokens, 300)
    rounds = {k: Round(k, k + 1, sum(rate**depth for depth in range(k + 1))) for k in range(1, 6)}
    estimator = Estimator(server, DraftCost(replace(LARGE, layers=1, dense=2e8, attention=())), rounds)
    estimate = estimator.estimate(concurrency)
    assert [first for first, *_ in estimate.schedule] == [1, *(last + 1 for _, last, _ in estimate.schedule)][:-1]
    for _, last, k in estimate.schedule:
        speedup = estimator.by_k(last)[k].value if k else 1
        assert speedup >= max(1, estimator.at(last).speedup / 1.02)
    if limit := estimate.stops_paying_at:
        assert not any(load.best_k for load in estimate.by_load if load.concurrency >= limit)
        assert limit == 1 or estimator.at(limit - 1).best_k


def test_the_faster_drafter_is_the_best_though_it_is_not_the_longer(zoo, pair, target, as_if_large, monkeypatch):
    """The target drafts for itself without a fault, and at its own cost."""
    monkeypatch.setattr("eaglekit.target.standalone.draft_model_cost", lambda _: DraftCost(LARGE))
    report = eaglekit.validate(None, [target, pair.draft], trace=zoo.trace())
    best, other = report.reports
    assert (best.name, other.standing.outcome) == (str(pair.draft), "worse")
    assert other.standing.relative_speed < 1 < 1 + other.standing.change


def test_run_publishes_no_slow_down_unless_told_to_and_launches_the_best_k(zoo, pair, as_if_large, tmp_path):
    def run(name, **more):
        recipe = {"draft": str(pair.draft), "target": str(pair.target), "trace": str(zoo.trace()), "output": name}
        (tmp_path / "r.yaml").write_text(json.dumps(recipe | more))
        return eaglekit.run(tmp_path / "r.yaml")

    slow = {"serving": {"gpu": "b200", "tensor_parallel": 8}}  # its passes are then too short to be worth saving
    refused = run("slow", **slow)
    assert (refused.exit_code, codes(refused), (tmp_path / "slow").exists()) == (1, {Code.SLOWER}, False)
    assert "Not worth serving at any load" in eaglekit.render(refused)
    assert run("slow", gates={"min_speedup": 0}, **slow).conversion.written

    published = run("fast", decoding={"k": 1})
    speculation = f'"num_speculative_tokens": {max(k for *_, k in published.estimate.schedule)}, '
    assert speculation != '"num_speculative_tokens": 1, '
    assert speculation in published.next_steps[1].command
    assert speculation in (tmp_path / "fast" / "README.md").read_text()
    assert speculation in json.loads((tmp_path / "fast" / MANIFEST).read_text())["launch"]["vllm@0.36"]


def test_when_nothing_pays_no_k_is_named(zoo, pair):
    report = validated(zoo, pair, draft_cost=0.95)
    assert (report.passed, report.acceptance.best_k) == (True, None)
    assert max(chain.speedup for chain in report.acceptance.by_k) < 1
    assert "Not worth serving" in eaglekit.render(report, "text")
    assert report.next_steps[0].command.startswith("eaglekit diagnose")


@pytest.mark.parametrize(
    ("variant", "decoding"),
    [("eagle3", {"k": 1}), ("eagle3", {"k": 4}), ("eagle3", {"tree": Tree(3, 2, 6)}), ("dflash", {"k": 4})],
    ids=str,
)
def test_the_speed_up_is_what_a_clock_on_the_live_loop_shows(zoo, monkeypatch, variant, decoding):
    """On this clock, a pass of the target takes 1 and a pass of the drafter 0.2. Plain decoding takes 1 for a token."""
    pair, clock, in_round = zoo.pair("llama", variant), [], []

    def ticking(function, seconds):
        return lambda *given, **named: (clock.append(seconds * len(in_round)), function(*given, **named))[1]

    def one_round(*given, run=Speculator._round, **named):
        in_round.append(True)
        lines = run(*given, **named)
        in_round.clear()
        return lines

    monkeypatch.setattr(TargetModel, "forward", ticking(TargetModel.forward, 1))
    monkeypatch.setattr(DraftModel, "run_layers", ticking(DraftModel.run_layers, 0.2))
    monkeypatch.setattr(Speculator, "_round", one_round)
    monkeypatch.setattr("eaglekit.measure.live.comparison.Comparer._warm_up", lambda *_: None)  # which is not timed
    prompts = eaglekit.Prompts(file=zoo.prompts, limit=2)
    live = zoo.validate(pair, prompts=prompts, live=True, options={"runtime": runtime(batch_size=1)}, **decoding)
    tokens = live.acceptance.drafts + live.acceptance.accepted
    modelled = zoo.validate(pair, prompts=prompts, draft_cost=0.2, **decoding).acceptance
    assert modelled.speedup == pytest.approx(tokens / sum(clock))


def test_dearer_drafts_call_for_a_shorter_chain_and_the_launch_has_it(zoo, pair):
    reports = [validated(zoo, pair, draft_cost=cost) for cost in (0.0, 0.1, 0.4)]
    best = [report.acceptance.best_k for report in reports]
    assert best[0] > best[1] > best[2] == 1
    for k, report in zip(best, reports, strict=True):
        assert f'"num_speculative_tokens": {k}' in report.next_steps[0].command


def test_a_measured_speed_up_outranks_a_modelled_one(zoo, pair):
    report = zoo.validate(pair, live=True, draft_cost=0.0)
    acceptance, live = report.acceptance, report.live
    assert acceptance.speedup_source == "measured"
    assert f"in batches of {live.batch_size}." in eaglekit.render(report) and live.batch_size == len(
        acceptance.requests
    )
    assert acceptance.speedup == pytest.approx(live.tokens_per_second / live.plain_tokens_per_second)
    assert zoo.validate(pair, live=True).acceptance.draft_cost > 0
    assert acceptance.best_k == (3 if acceptance.speedup > 1 else None)
