"""Penalties, grammars, n-gram lookup and a draft model give the counters and answers that the real engines gave."""

import json

import pytest

from tests.references import served

STORED = json.loads(served.STORED.read_text())
LIVE = ("penalties", "mixed settings", "JSON schema", "n-gram, short", "draft model, JSON schema")

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("smollm2")]


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", served.CASES)
def test_replayed(tmp_path, name):
    case = served.CASES[name]
    report = served.measured(case, tmp_path)
    assert served.counters(report, case.engine) | {"answers": served.answers(report)} == STORED[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", LIVE)
def test_live(tmp_path, name):
    case = served.CASES[name]
    report = served.measured(case, tmp_path, live=True)
    assert served.counters(report, case.engine).items() <= STORED[name].items()
    assert report.live.identical_share == 1
