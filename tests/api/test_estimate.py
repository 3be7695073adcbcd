"""`estimate` answers from configs alone."""

import json
import subprocess
import sys

import pytest

import eaglekit
from eaglekit import Serving, Tree
from tests.support.large import CONFIG, DRAFT_CONFIG

SMALL = CONFIG | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
MODELS = {"target": CONFIG, "draft": DRAFT_CONFIG, "small": SMALL, "mtp": CONFIG | {"num_nextn_predict_layers": 1}}
ASKED = ["estimate", "draft", "--target", "target", "--acceptance-length", "2.6", "-k", "3"]


@pytest.fixture(autouse=True)
def _configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, config in MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))


def speedup(draft="draft", target="target", **options):
    return eaglekit.estimate(draft, target, **{"acceptance_length": 2.6, "k": 3} | options).estimate.speedup


def test_it_needs_no_torch():
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None); from eaglekit.cli.main import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", program, *ASKED, "--format", "json"], capture_output=True, check=True)
    estimate = json.loads(done.stdout)["estimate"]
    assert 1 < estimate["low"] < estimate["speedup"] == speedup() < estimate["high"] <= 2.6
    assert (estimate["gpu"], estimate["concurrency"]) == ("H100", 1)


def test_each_way_of_drafting_has_its_own_cost():
    assert speedup("ngram") > speedup() > speedup("mtp", None) > speedup("small") > speedup("target")


def test_each_option_moves_it_the_right_way():
    busy = {"serving": Serving(concurrency=128)}
    assert speedup(**busy) < speedup() < speedup(acceptance_length=3)
    assert speedup(serving=Serving(concurrency=128, gpu="h20")) < speedup(**busy)
    assert speedup(k=None, tree=Tree(3, 8, 32), **busy) < speedup(**busy)
    assert speedup(prompt_tokens=8000, answer_tokens=20) < speedup()
    holds = [
        eaglekit.estimate("draft", "target", acceptance_length=2, k=3, serving=Serving(kv_cache_dtype=dtype))
        for dtype in ("auto", "fp8")
    ]
    assert holds[1].estimate.most_requests == pytest.approx(2 * holds[0].estimate.most_requests, abs=1)


def test_its_floor(cli):
    assert [cli(*ASKED, "--min-speedup", floor).code for floor in (1.2, 2.6)] == [0, 1]
    assert "1 x H200" in cli(*ASKED, "--gpu", "h200").words


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([*ASKED[:5], "4.1", "-k", "3"], "from 1 to 4 at k=3"),
        ([*ASKED[:5], "nan", "-k", "3"], "from 1 to 4 at k=3"),
        (ASKED[:6], "Give -k or --tree"),
        ([*ASKED, "--tree", "2,2,4"], "disagree"),
        ([*ASKED, "--answer-tokens", "0"], "answer_tokens must be"),
        ([*ASKED, "--concurrency", "0"], "concurrency must be"),
        ([*ASKED, "--gpu", "abacus"], "h100"),
        (["estimate", "ngram", *ASKED[4:]], "No target is given"),
    ],
)
def test_bad_input(cli, words, said):
    result = cli(*words)
    assert (result.code, said in result.err) == (2, True), result.text
