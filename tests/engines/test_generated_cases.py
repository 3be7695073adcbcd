"""Our verdicts and counters against what the real engines gave for generated cases. No engine is needed."""

from dataclasses import replace

import pytest

from tests.engines.real.engines import ENGINES
from tests.references.generated.cases import Case
from tests.references.generated.comparison import LOSS, claims, counters, disagreement
from tests.references.generated.outcomes import case_names, read_outcomes, tried_traits, untried_traits
from tests.references.generated.traits import BLOCKS, TRAITS
from tests.support.layouts import edit_config, read_config

RUNS = {engine: read_outcomes(engine) for engine in ENGINES}
STORED = [(engine, name) for engine, runs in RUNS.items() for name in case_names(runs)]
ONCE_WRONG = [
    ("vllm@0.32+cpu", "eagle3/flat/mapped-padding/1104"),
    ("vllm@0.32+cpu", "eagle/flat/sglang-name/1119"),
    ("vllm@0.32+cpu", "eagle3/flat/own-embedding+tied+phi3-target+second-hidden-norm/1144"),
    ("vllm@0.32+cpu", "eagle/flat/gemma2-target/3200"),
    ("vllm@0.32+cpu", "eagle/original/gemma2-target+miscounted-layers/5002"),
    ("vllm@0.32+gpu", "dspark/speculators/nested-bonus-anchor+unused-window/3018"),
    ("vllm@0.32+gpu", "eagle3/speculators/odd-heads/3200"),
    ("vllm@0.27+gpu", "eagle3/speculators/longrope+context-override/3002"),
    ("vllm@0.27+gpu", "dspark/specforge//3200"),
    ("vllm@0.27+cpu", "dspark/modelopt/outer-layers+to-speculators+adjacent-pairs/2006"),
    ("vllm@0.27+cpu", "eagle3/angelslim/second-hidden-norm+gemma2-target+narrow/3012"),
    ("vllm@0.27+cpu", "eagle/flat/all-kv-heads+qwen2-target/7004"),
    ("vllm@0.27+gpu", "dspark/deepspec/no-markov+gated-markov/7011"),
    ("sglang@1.0", "eagle3/flat/logit-scale/2015"),
    ("sglang@1.0", "eagle/sglang/qwen2-name+copied-head/1033"),
    ("sglang@1.0", "eagle3/speculators/no-speculators-config/1070"),
]


def covered_by(engine, name):
    """A trait counts only where no other can have stopped the engine first."""
    case = Case.named(name)
    runs = {key: run for key, run in RUNS[engine].items() if run["case"] == name}
    return {*tried_traits(runs), (case.kind, case.layout), (case.kind, engine)}


def covering_subset():
    """Few cases that between them have every trait and layout, and every kind on each engine."""
    chosen = set(ONCE_WRONG)
    met = set().union(*(covered_by(*case) for case in chosen))
    left = {case: covered_by(*case) - met for case in STORED}
    while any(left.values()):
        best = max(left, key=lambda case: len(left[case]))
        chosen.add(best)
        left = {case: covered - left[best] for case, covered in left.items()}
    return chosen


SUBSET = covering_subset()
CASES = [pytest.param(*case, marks=[] if case in SUBSET else [pytest.mark.slow]) for case in STORED]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("cases")


@pytest.mark.parametrize(("engine", "name"), CASES)
def test_the_engine_bore_us_out(root, engine, name):
    found = claims(Case.named(name), engine, root, replays_fine=(engine, name) in SUBSET)
    runs = {key: run for key, run in RUNS[engine].items() if run["case"] == name}
    given = {key: run["given"] for key, run in runs.items()}
    assert {claim.key: claim.fingerprint for claim in found} == given, f"python -m tests.references.generated {engine}"
    assert [disagreement(claim, runs[claim.key]) for claim in found] == [None] * len(runs)


def test_the_cases_of_a_default_run_have_every_trait():
    assert set(STORED) >= SUBSET
    assert {trait for _, name in SUBSET for trait in Case.named(name).trait_names} == TRAITS.keys()


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_has_met_every_trait(engine):
    assert untried_traits(engine, RUNS[engine]) == [], f"python -m tests.references.generated {engine} --untried"


@pytest.mark.parametrize("engine", [name for name in ENGINES if name.startswith("vllm")])
def test_vllm_has_run_the_speculators_layout_as_input_and_as_output(engine):
    ran = [(Case.named(run["case"]), run["form"]) for run in RUNS[engine].values() if run["outcome"] == "ran"]
    assert {case.kind for case, form in ran if (case.layout, form) == ("speculators", "as-is")} >= {"eagle3", "dflash"}
    written = [case for case, form in ran if form == "converted" and "to-speculators" in case.trait_names]
    assert {case.kind for case in written} >= {"eagle3", "dflash"}


@pytest.mark.parametrize("kind", ["eagle3", "mla", *BLOCKS])
def test_the_drafters_are_accepted_in_depth_and_feel_one_wrong_layer(root, tmp_path, kind):
    case = Case.named(f"{kind}/flat//0")
    target, draft = case.save_target(root), case.save_drafter(tmp_path / "draft")
    as_trained, config = counters(case, target, draft), read_config(draft)
    assert min(as_trained) > 0
    if kind in BLOCKS:
        edit_config(draft, dflash_config=config["dflash_config"] | {"target_layer_ids": [0, 2, 6]})
    else:
        edit_config(draft, eagle_aux_hidden_state_layer_ids=[2, 4, 6])
    assert counters(case, target, draft) != as_trained


def test_a_refusal_for_another_cause_is_a_disagreement(root):
    claim = claims(Case.named("eagle3/flat/stray-top-tensor/0"), "vllm@0.32+cpu", root)[0]
    run = {"outcome": "refused", "error": "ValueError: There is no module or parameter named 'stray' in LlamaModel."}
    assert disagreement(claim, run) is None
    for other in (run["error"].replace("stray", "fc_norm"), "ValueError: Unsupported activation: gelu.", "OSError"):
        assert "another cause" in disagreement(claim, run | {"error": other})


def test_a_loss_that_the_drafter_does_not_feel_is_a_disagreement(root):
    claim = claims(Case.named("eagle3/flat/nested-taps/0"), "vllm@0.32+cpu", root)[0]
    assert claim.verdict == LOSS
    assert disagreement(claim, {"outcome": "ran", "counters": claim.as_read}) is None
    unfelt = replace(claim, as_read=claim.as_trained)
    assert "as trained" in disagreement(unfelt, {"outcome": "ran", "counters": claim.as_trained})


@pytest.mark.parametrize(("trait", "is_passed"), [("scaled-short-context", False), ("short-context", True)])
def test_counters_are_compared_unless_a_request_passes_the_context(root, trait, is_passed):
    claim = claims(Case.named(f"eagle3/flat/{trait}/0"), "vllm@0.32+cpu", root)[0]
    assert bool(disagreement(claim, {"outcome": "ran", "counters": claim.as_trained})) == is_passed
    assert bool(disagreement(claim, {"outcome": "ran", "counters": [9, 3, 2, 1]})) != is_passed


@pytest.mark.parametrize(
    ("change", "said"),
    [({"outcome": "crashed"}, "the engine crashed"), ({"counters": [40, 30, 20, 10]}, "the engine counts")],
)
def test_another_outcome_is_a_disagreement(root, change, said):
    claim = claims(Case.named("eagle3/flat/tied/0"), "vllm@0.32+cpu", root)[0]
    run = {"outcome": "ran", "counters": claim.as_trained}
    assert disagreement(claim, run) is None
    assert said in disagreement(claim, run | change)
