"""The engines still give what is stored of them, and take the printed schedule of k."""

import json
from dataclasses import replace

import pytest

from eaglekit.engines.deployment import Deployment
from tests.engines.real.engines import ENGINES
from tests.engines.real.running import interpreter
from tests.references import served

pytestmark = pytest.mark.engine

SCHEDULE = ((1, 1, 3), (2, 2, 1), (3, 256, 0))


def on_engine(case, report, folder):
    engine = ENGINES[case.engine]
    with engine.imported(interpreter(engine.variable), folder) as run:
        return served.served(case, report, run)


@pytest.mark.parametrize("name", served.CASES)
def test_stored(tmp_path, name):
    case = served.CASES[name]
    assert on_engine(case, served.measured(case, tmp_path), tmp_path) == json.loads(served.STORED.read_text())[name]


@pytest.mark.parametrize(
    ("engine", "draft"),
    [
        (served.CPU, "eagle3"),
        (served.GPU, "eagle3"),
        (served.SGLANG, "eagle3"),
        (served.CPU, "ngram"),
        (served.CPU, served.SMOLLM2),
    ],
)
def test_a_schedule_is_followed(tmp_path, monkeypatch, engine, draft):
    """One request alone gets the largest k. Of four at once, most rounds get none."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Deployment, "schedule_for", lambda *_: SCHEDULE)
    case = served.Case(engine, served.EDITS[:4], draft=draft, new_tokens=24, decoding={"prompt_lookup_max": 2})
    if engine == served.SGLANG:
        case = replace(case, flags="--disable-decode-cuda-graph")  # it would capture one for each k, even on a CPU
    else:
        case = replace(case, flags=served.SHORTER)
    alone = replace(case, texts=case.texts[:1])
    report = served.measured(alone, tmp_path / "alone")
    assert on_engine(alone, report, tmp_path)["accepted"] == served.counters(report, engine)["accepted"]
    report = served.measured(case, tmp_path / "four")
    theirs = on_engine(case, report, tmp_path)
    assert theirs["answers"] == served.answers(report)
    assert sum(theirs["accepted"]) < report.acceptance.accepted / 2
