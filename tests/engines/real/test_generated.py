"""The stored outcomes of generated cases are still the engines'. This reruns a sample of them."""

import pytest

from tests.engines.real.engines import ENGINES, HEAD_ENGINES
from tests.engines.real.running import interpreter
from tests.references.generated.cases import Case
from tests.references.generated.comparison import claims, disagreement, run_claim
from tests.references.generated.heads import HeadCase, head_claims, head_disagreement
from tests.references.generated.outcomes import case_names, read_outcomes

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_every_twentieth_case(engine, tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    with engine.imported(interpreter(engine.variable), root) as run_command:
        for name in case_names(read_outcomes(engine.name))[::20]:
            for claim in claims(Case.named(name), engine.name, root):
                assert disagreement(claim, run_claim(run_command, claim)) is None, claim.key


@pytest.mark.parametrize("engine", HEAD_ENGINES.values(), ids=HEAD_ENGINES)
def test_every_tenth_case_of_a_head(engine, tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    with engine.imported(interpreter(engine.variable), root) as run_command:
        for name in case_names(read_outcomes(f"heads-{engine.name}"))[1::10]:
            for claim in head_claims(HeadCase.named(name), engine.name, root):
                assert head_disagreement(claim, run_claim(run_command, claim)) is None, claim.key
