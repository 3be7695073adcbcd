"""The engines still give what is stored of their MTP heads."""

import json

import pytest

from tests.engines.real.engines import ENGINES
from tests.engines.real.running import interpreter
from tests.references import heads

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    engine = ENGINES[request.param]
    with engine.imported(interpreter(engine.variable), tmp_path_factory.mktemp("logs")) as run:
        yield run


@pytest.mark.parametrize(
    ("run", "case"),
    [
        pytest.param(case.engine, case, id=case.name)
        for case in sorted(heads.CASES.values(), key=lambda case: case.engine)
    ],
    indirect=["run"],
)
def test_stored(tmp_path, run, case):
    stored = json.loads(heads.STORED.read_text())[case.name]
    counters, answers = heads.served(case, tmp_path, run)
    assert counters == {"drafts": stored["drafts"], "accepted": stored["accepted"]}
    assert answers == stored.get("answers", answers)
