"""`validate --server`, against mocks that answer as vLLM and SGLang do."""

from http.server import BaseHTTPRequestHandler

import pytest

import eaglekit
from eaglekit import Code, EaglekitError
from tests.support.counting_server import counting_server
from tests.support.drafters import random_drafter, save
from tests.support.servers import listening
from tests.support.zoo import codes


@pytest.fixture
def ask(zoo, pair):
    """The mock counts what `served` earns, which need not be the drafter under test."""

    def run(engine="vllm", draft=pair.draft, served=pair.draft, k=3, **how):
        earned = eaglekit.validate(None, served, trace=zoo.trace(), decoding=eaglekit.Decoding(k=k)).acceptance.requests
        with counting_server(zoo.trace(), earned, engine, k=k, **how) as url:
            return eaglekit.validate(None, draft, trace=zoo.trace(), server=f"{url}/v1")

    return run


@pytest.mark.parametrize(("engine", "k"), [("vllm", 3), ("vllm", 2), ("sglang", 3)])
def test_agreement(ask, engine, k):
    report = ask(engine, k=k)
    assert (report.passed, report.server.blame, report.server.identical_share, report.server.k) == (True, None, 1, k)
    assert report.server.acceptance_length == report.server.reference_length > 1


def test_sglang_takes_one_step_for_a_whole_block(ask):
    report = ask("sglang", info={"speculative_num_steps": 1, "speculative_num_draft_tokens": 4})
    assert (report.passed, report.server.k) == (True, 3)


def test_who_gets_the_blame(ask, tmp_path):
    useless = save(tmp_path, *random_drafter(seed=3))
    engine = ask(served=useless)
    assert (engine.server.blame, codes(engine)) == ("engine", {Code.SERVER_DIFFERS})
    assert ask("sglang", served=useless).server.blame == "config"  # SGLang does not register this drafter's name
    assert ask(draft=useless, served=useless).server.blame == "weights"


def test_a_release_that_is_not_covered_gets_no_blame(ask, tmp_path):
    report = ask(served=save(tmp_path, *random_drafter(seed=3)), version="0.99.0")
    assert (report.server.blame, codes(report)) == (None, {Code.SERVER_DIFFERS, Code.RELEASE_NOT_COVERED})


def test_a_server_with_other_weights_is_refused(ask, pair):
    def parting_at(place):
        return lambda tokens: [*tokens[:place], *((token + 1) % 40 for token in tokens[place:])]

    outcomes = {
        (is_named, place): ask(root=str(pair.target) if is_named else "org/tuned", change=parting_at(place))
        for is_named in (True, False)
        for place in (3, 20)
    }
    assert {case: report.exit_code for case, report in outcomes.items() if report.passed} == {(True, 20): 0}
    assert all(codes(each) == {Code.SERVER_UNCONFIRMED} for each in outcomes.values() if not each.passed)


def test_other_traffic_cannot_decide(ask):
    report = ask(strangers=1)
    assert (report.exit_code, report.server.other_traffic, report.server.blame) == (2, True, None)


def test_bad_addresses(zoo, pair):
    with listening(BaseHTTPRequestHandler) as url:
        pass
    for address, said in [
        (url, "Cannot reach"),
        ("file:///nothing", "plain http"),
        (url.replace("//", "//me:secret@"), "plain http"),
    ]:
        with pytest.raises(EaglekitError, match=said) as raised:
            eaglekit.validate(None, pair.draft, trace=zoo.trace(), server=address)
        assert "secret" not in str(raised.value)
