"""Our verdicts on damaged and repaired MTP heads against what the real engines gave. No engine is needed."""

import pytest

from tests.engines.real.engines import HEAD_ENGINES
from tests.references.generated.heads import HeadCase, head_claims, head_disagreement
from tests.references.generated.outcomes import case_names, read_outcomes
from tests.support.repackaging import DAMAGES
from tests.support.zoo import LOSS

RUNS = {engine: read_outcomes(f"heads-{engine}") for engine in HEAD_ENGINES}


@pytest.mark.quick(16)
@pytest.mark.parametrize(("engine", "name"), [(engine, name) for engine in RUNS for name in case_names(RUNS[engine])])
def test_the_engine_bore_us_out(tmp_path, engine, name):
    found = head_claims(HeadCase.named(name), engine, tmp_path)
    runs = {key: run for key, run in RUNS[engine].items() if run["case"] == name}
    rerun = f"python -m tests.references.generated {engine} --heads"
    assert {claim.key: claim.fingerprint for claim in found} == {key: run["given"] for key, run in runs.items()}, rerun
    assert [head_disagreement(claim, runs[claim.key]) for claim in found] == [None] * len(runs)


@pytest.mark.parametrize("engine", HEAD_ENGINES)
def test_each_engine_has_met_every_damage_and_quantized_models(engine):
    cases = list(map(HeadCase.named, case_names(RUNS[engine])))
    assert {case.damage for case in cases} >= DAMAGES.keys()
    assert {case.damage for case in cases if not case.is_exact} >= {"dropped", "unlisted"}


def test_a_loss_that_does_not_show_is_a_disagreement(tmp_path):
    claim = head_claims(HeadCase.named("mimo/plain/dropped"), "sglang@1.0", tmp_path)[0]
    assert claim.verdict == LOSS
    assert head_disagreement(claim, {"outcome": "ran", "counters": [124, 0, 0, 0]}) is None
    assert "as trained" in head_disagreement(claim, {"outcome": "ran", "counters": claim.as_trained})
