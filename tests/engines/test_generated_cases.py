"""Our verdicts and counters against what the real engines gave for generated cases. No engine is needed."""

import pytest

from tests.engines.real.engines import ENGINES
from tests.references.generated.cases import Case
from tests.references.generated.comparison import claims, disagreement
from tests.references.generated.outcomes import case_names, read_outcomes, tried_traits, untried_traits
from tests.references.generated.traits import TRAITS

RUNS = {engine: read_outcomes(engine) for engine in ENGINES}
STORED = [(engine, name) for engine, runs in RUNS.items() for name in case_names(runs)]


def covered_by(engine, name):
    """A trait counts only where no other can have stopped the engine first."""
    case = Case.named(name)
    runs = {key: run for key, run in RUNS[engine].items() if run["case"] == name}
    return {*tried_traits(runs), (case.kind, case.layout), (case.kind, engine)}


def covering_subset():
    """Few cases that between them have every trait and layout, and every kind on each engine."""
    left, chosen = {case: covered_by(*case) for case in STORED}, set()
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
    found = claims(Case.named(name), engine, root)
    runs = {key: run for key, run in RUNS[engine].items() if run["case"] == name}
    given = {key: run["given"] for key, run in runs.items()}
    assert {claim.key: claim.fingerprint for claim in found} == given, f"python -m tests.references.generated {engine}"
    assert [disagreement(claim, runs[claim.key]) for claim in found] == [None] * len(runs)


def test_the_cases_of_a_default_run_have_every_trait():
    assert {trait for _, name in SUBSET for trait in Case.named(name).trait_names} == TRAITS.keys()


@pytest.mark.parametrize("engine", ENGINES)
def test_each_engine_has_met_every_trait(engine):
    assert untried_traits(engine, RUNS[engine]) == [], f"python -m tests.references.generated {engine} --untried"


@pytest.mark.parametrize(
    ("change", "said"),
    [({"outcome": "crashed"}, "the engine crashed"), ({"counters": [40, 30, 20, 10]}, "the engine counts")],
)
def test_another_outcome_is_a_disagreement(root, change, said):
    claim = claims(Case.named("eagle3/flat/tied/0"), "vllm@0.32+cpu", root)[0]
    run = {"outcome": "ran", "counters": claim.as_trained}
    assert disagreement(claim, run) is None
    assert said in disagreement(claim, run | change)
