"""A run that stops by itself decides as one on all the prompts would."""

import json
import random
from dataclasses import replace

import pytest

import eaglekit
from benchmarks.stopping import length, logs, stopped
from eaglekit import Code, Decoding, EaglekitError, Gates, Prompts
from eaglekit.io.tensors import from_array
from eaglekit.measure.stopping.intervals import Intervals
from eaglekit.recording import local
from eaglekit.target.check import sample
from eaglekit.target.generate.generator import Generator
from eaglekit.trace.format import read_trace
from tests.support.drafters import save
from tests.support.feature_server import Features, serving_features
from tests.support.recipes import write_recipe
from tests.support.training import workers
from tests.support.zoo import NEW_TOKENS, TEXTS, codes, counters, finding, runtime, write_log, write_prompts

MANY = 200
DECODING = Decoding(max_new_tokens=NEW_TOKENS)


@pytest.fixture(scope="module")
def log(zoo):
    records = (
        {"prompt": f"{i * 7919} {TEXTS[i % 6]}", "category": "rare" if i % 8 == 0 else "usual"} for i in range(MANY)
    )
    return Prompts(file=write_prompts(zoo.root / "stopping.jsonl", records))


@pytest.fixture(scope="module")
def trace(zoo, pair, log):
    eaglekit.record(pair.target, zoo.root / "stopping.trace", prompts=log, decoding=DECODING, runtime=runtime())
    return zoo.root / "stopping.trace"


@pytest.fixture(scope="module")
def replay(pair, trace):
    def run(draft=pair.draft, seed=None, **gates):
        options = {"decoding": Decoding(seed=seed), "gates": Gates(**gates), "runtime": runtime()}
        return eaglekit.validate(None, draft, trace=trace, **options)

    return run


@pytest.fixture(scope="module")
def whole(replay):
    return replay()


@pytest.fixture(scope="module")
def figure(whole):
    return whole.acceptance.acceptance_length


@pytest.fixture
def cold(pair, log):
    def run(*, prompts=log, cache=False, options=(), **gates):
        given = {"gates": Gates(**gates), "runtime": runtime(cache=cache), **dict(options)}
        return eaglekit.validate(pair.target, pair.draft, prompts=prompts, **{"decoding": DECODING} | given)

    return run


@pytest.fixture
def generated(monkeypatch):
    """The sizes of the batches that the target answered."""
    sizes, generate = [], Generator.generate
    monkeypatch.setattr(Generator, "generate", lambda *each: sizes.append(len(each[1])) or generate(*each))
    return sizes


def stored(report, path):
    path.write_text(eaglekit.render(report, "json"))
    return path


def by_prompt(report):
    return {each.conversation: (each.drafts, each.accepted_per_position) for each in report.acceptance.requests}


@pytest.mark.parametrize(("share", "code"), [(0.6, 0), (1.6, 1)])
def test_a_distant_floor_is_decided_on_a_few_prompts(cold, whole, figure, generated, share, code):
    report = cold(stop_early=True, min_acceptance_length=share * figure)
    assert (report.exit_code, report.stopping.reason, report.stopping.available) == (code, "decided", MANY)
    assert sum(generated) == report.stopping.prompts == report.settings["prompt_count"] <= 40
    assert by_prompt(report).items() < by_prompt(whole).items()
    assert max(by_prompt(report)) > 100
    low, high = report.acceptance.interval
    assert low < figure < high
    assert not low < share * figure < high
    assert f"Stopped after {report.stopping.prompts} of {MANY} prompts" in eaglekit.render(report, "text")


def test_a_near_floor_takes_every_prompt_once_and_one_loading(cold, whole, figure, generated, monkeypatch):
    loads, load = [], local.open_session
    monkeypatch.setattr(local, "open_session", lambda *each, **named: loads.append(1) or load(*each, **named))
    report = cold(stop_early=True, min_acceptance_length=figure * 1.001)
    assert (report.exit_code, report.stopping.reason) == (1, "exhausted")
    assert (by_prompt(report), sum(generated), len(loads)) == (by_prompt(whole), MANY, 1)
    assert report.ngram.tokens_per_pass == whole.ngram.tokens_per_pass
    assert report.fingerprints == whole.fingerprints


def test_a_trace_gives_the_same_draw_and_the_seed_another(cold, replay):
    from_trace = replay(stop_early=True)
    assert from_trace.stopping.prompts == 20
    assert by_prompt(from_trace) == by_prompt(cold(stop_early=True)) != by_prompt(replay(seed=1, stop_early=True))


def test_every_gate_must_be_decided(replay, whole, as_if_large):
    acceptance = whole.acceptance
    near = [
        {"min_position_rates": (0, acceptance.position_rates[1])},
        {"min_category_lengths": {"Rare": acceptance.by_category["rare"].acceptance_length}},
        {"min_speedup": replay().estimate.speedup},
    ]
    far = [{"min_position_rates": (0.01, 0)}, {"min_category_lengths": {"Rare": 1.0}}, {"min_speedup": 0.3}]
    assert [replay(stop_early=True, **gate).stopping.prompts for gate in near] == [MANY] * 3
    assert [replay(stop_early=True, **gate).stopping.reason for gate in far] == ["decided"] * 3


def test_each_of_several_drafters_must_be_decided(replay, pair, run):
    weak = replay(run / "1").acceptance.acceptance_length
    assert replay(stop_early=True, min_acceptance_length=weak).stopping.reason == "decided"
    both = replay([pair.draft, run / "1"], stop_early=True, min_acceptance_length=weak)
    assert [child.stopping.prompts for child in both.reports] == [MANY, MANY]


def test_precision(replay, figure):
    loose, tight, impossible = (replay(precision=share) for share in (0.3, 0.07, 0.001))
    assert loose.stopping.prompts < tight.stopping.prompts < MANY
    assert (tight.stopping.reason, codes(tight, "warning") & {Code.IMPRECISE}) == ("precise", set())
    assert all(abs(end / tight.acceptance.acceptance_length - 1) <= 0.07 for end in tight.acceptance.interval)
    assert impossible.passed
    assert "no more prompts" in finding(impossible, Code.IMPRECISE).message


@pytest.mark.parametrize("share", [0.99, 1.01])
def test_precision_alone_gives_no_verdict_on_a_floor_inside_the_interval(replay, figure, share):
    floor = share * replay(precision=0.3).acceptance.acceptance_length
    assert replay(precision=0.3, min_acceptance_length=floor).exit_code == 2
    assert replay(precision=0.3, stop_early=True, min_acceptance_length=floor).exit_code == int(figure < floor)


def test_repeats_end_a_run_that_they_cannot_make_precise(cold, tmp_path):
    report = cold(prompts=Prompts(file=write_prompts(tmp_path / "p.jsonl", TEXTS * 500)), precision=0.01)
    assert (report.stopping.reason, report.stopping.prompts) == ("repeats", 40)
    assert "only repeat" in finding(report, Code.IMPRECISE).message


def test_a_baseline_of_all_prompts_is_paired_with_the_drawn_ones(cold, replay, whole, run, tmp_path):
    baseline = stored(whole, tmp_path / "base.json")
    same = cold(stop_early=True, baseline=baseline, tolerance=0.1)
    assert (same.baseline.outcome, same.baseline.change, same.stopping.reason) == ("passed", 0, "decided")
    assert -0.1 <= same.baseline.interval[0] < 0
    worse = replay(run / "1", stop_early=True, baseline=baseline)
    assert (worse.baseline.outcome, worse.stopping.reason) == ("failed", "decided")


def test_a_stopped_run_serves_as_a_baseline(cold, replay, log, tmp_path):
    baseline = stored(cold(stop_early=True), tmp_path / "base.json")
    for report in (replay(baseline=baseline), replay(stop_early=True, baseline=baseline)):
        assert (report.baseline.outcome, report.baseline.prompts, report.baseline.change) == ("passed", 20, 0)
    with pytest.raises(EaglekitError, match="the seed that draws"):
        replay(seed=1, stop_early=True, baseline=baseline)
    with pytest.raises(EaglekitError, match="the prompts"):
        cold(prompts=replace(log, limit=MANY - 1), stop_early=True, baseline=baseline)


def test_an_untrained_embedding_is_found(replay, pair, tmp_path):
    table = pair.model.get_input_embeddings().weight.detach()
    report = replay(
        save(tmp_path / "d", pair.config, pair.weights | {"embed_tokens.weight": table.flip(0)}), stop_early=True
    )
    assert not finding(report, Code.OWN_EMBEDDING).undecided
    assert report.exit_code == 1


def test_verdicts_and_fingerprints_take_in_prompts_that_are_never_drawn(cold, whole, log, tmp_path):
    records = [json.loads(line) for line in log.file.read_text().splitlines()]
    undrawn = min(by_prompt(whole).keys() - by_prompt(cold(stop_early=True)).keys())
    records[undrawn] |= {"temperature": 0.5, "min_p": 0.1}
    prompts, engine = Prompts(file=write_prompts(tmp_path / "p.jsonl", records)), {"engine": "vllm@0.32"}
    assert Code.ENGINE_SAMPLING in codes(cold(prompts=prompts, options=engine, stop_early=True))
    options = {"as_trained": True, "decoding": Decoding(max_new_tokens=6)}
    early, late = (cold(prompts=prompts, options=options, stop_early=each) for each in (True, False))
    assert undrawn not in by_prompt(early)
    assert early.fingerprints == late.fingerprints


def test_an_error_names_the_prompt_by_its_place_in_the_file(cold, whole, tmp_path):
    place = max(by_prompt(cold(stop_early=True)))
    records = [{"prompt_token_ids": [10**6 if number == place else 5]} for number in range(MANY)]
    with pytest.raises(EaglekitError, match=f"Prompt {place + 1} "):
        cold(prompts=Prompts(file=write_prompts(tmp_path / "p.jsonl", records)), stop_early=True)


def test_the_cache_serves_a_shorter_run_and_is_extended_for_a_longer_one(
    cold, replay, generated, tmp_path, monkeypatch
):
    monkeypatch.setenv("EAGLEKIT_CACHE", str(tmp_path))
    short, long, short_again, long_again = (cold(cache=True, precision=each) for each in (0.3, 0.07, 0.3, 0.07))
    assert [each.trace.reused for each in (short, long, short_again, long_again)] == [False, False, True, True]
    assert sum(generated) == long.stopping.prompts > short.stopping.prompts
    assert (short.acceptance, long.acceptance) == (short_again.acceptance, long_again.acceptance)
    assert by_prompt(long) == by_prompt(replay(precision=0.07))


@pytest.mark.slow
def test_logged_answers(cold, pair, trace, tmp_path):
    prompts = Prompts(file=write_log(tmp_path / "log.jsonl", trace), answers="logged")
    early, late = (cold(prompts=prompts, precision=each) for each in (0.07, None))
    assert 20 < early.stopping.prompts < MANY
    assert by_prompt(early).items() < by_prompt(late).items()


def test_a_failed_self_check_discards_the_earlier_stages(zoo, pair, log, generated, monkeypatch):
    def run():
        gates = {"gates": Gates(precision=0.001)}
        return zoo.validate(pair, prompts=replace(log, limit=40), options=gates, max_new_tokens=4, max_k=3)

    expected, generate = run(), Generator.generate

    def spoilt_unless_plain(generator, requests, *more):
        recordings = generate(generator, requests, *more)
        zeroed = [replace(each, hidden_states=from_array(0 * each.hidden_states.array())) for each in recordings]
        return recordings if generator.model.is_plain else zeroed

    generated.clear()
    monkeypatch.setattr(Generator, "generate", spoilt_unless_plain)
    monkeypatch.setattr(sample, "difference", lambda *_: "it is off" if generated == [20, 20] else None)
    monkeypatch.setattr(sample, "_GROWTH", 0)
    report = run()
    assert "recorded again" in finding(report, Code.SELF_CHECK).message
    assert report.acceptance == expected.acceptance


def test_record_stops_at_a_precision(pair, log, replay, generated, tmp_path):
    def record(precision, drafts=(pair.draft,), **more):
        options = {"prompts": log, "decoding": DECODING, "runtime": runtime(), **more}
        return eaglekit.record(pair.target, tmp_path / "t", drafts=drafts, precision=precision, **options)

    expected, report = replay(precision=0.07), record(0.07)
    assert report.stopping == expected.stopping
    assert len(read_trace(tmp_path / "t").recordings) == sum(generated) == expected.stopping.prompts
    for prompts in (Prompts(), log, replace(log, limit=MANY)):
        replayed = eaglekit.validate(None, pair.draft, trace=tmp_path / "t", prompts=prompts, runtime=runtime())
        assert sorted(counters(replayed)) == sorted(counters(expected))
    assert [record(each).trace.reused for each in (0.07, 0.3)] == [True, True]
    assert record(0.3).settings["prompt_count"] == expected.stopping.prompts
    with pytest.raises(EaglekitError, match="is kept"):
        record(None)
    with pytest.raises(EaglekitError, match="name a drafter"):
        record(0.07, drafts=())
    with serving_features(Features(pair.model, tmp_path / "saved", root=str(pair.target))) as url:
        assert record(0.3, server=url, overwrite=True).stopping == replay(precision=0.3).stopping


@pytest.mark.slow
def test_workers_stop_together(cold, replay):
    expected = by_prompt(replay(precision=0.07))
    assert workers(*[lambda: by_prompt(cold(precision=0.07, options={"distribute": True})) != expected] * 2) == [0, 0]


def test_flags_and_recipe_keys(cli, pair, trace, log, tmp_path):
    flags = ("validate", pair.draft, "--format", "json", "--device", "cpu")
    assert cli(*flags, "--trace", trace, "--stop-early").json["stopping"]["reason"] == "decided"
    assert cli(*flags, "--trace", trace, "--precision", 0.3).json["stopping"]["reason"] == "precise"
    assert "cannot stop early" in cli(*flags, "--target", pair.target, "--stop-early", "--live").err
    assert "precision must be" in cli(*flags, "--trace", trace, "--precision", 2).err
    gates = {"stop_early": True, "min_acceptance_length": 3.9}
    report = eaglekit.run(
        write_recipe(tmp_path / "r.yaml", draft=pair.draft, target=pair.target, trace=trace, gates=gates)
    )
    assert (report.exit_code, report.stopping.prompts) == (1, 20)
    assert "--limit 100" in report.next_steps[0].command


def test_prompts_that_are_all_alike_leave_room_for_others():
    low, high = Intervals(look=1, loop_rounds=32).of_length([(64, 64)] * 24, k=3)
    assert low < 0.97 * 2 < 1.03 * 2 < high


@pytest.mark.quick(1)
@pytest.mark.parametrize("kind", range(4))
def test_the_interval_holds_even_for_a_run_that_stops_as_soon_as_it_does_not(kind):
    generator = random.Random(kind)
    real = [
        (round(128 / each), 128 - round(128 / each))
        for each in (1 + generator.betavariate(1.2, 4) * 3 for _ in range(300))
    ]
    log = list(logs(real).values())[kind]
    truth, most_tokens = length(log), max(map(sum, log))
    runs = [
        stopped(log, most_tokens, generator, lambda low, _, high: high - low < 0.4 or not low < truth < high)
        for _ in range(100)
    ]
    assert sum(not low <= truth <= high for _, low, high in runs) <= 3
