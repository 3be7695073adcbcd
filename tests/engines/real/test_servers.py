"""The printed launch command starts the engine's own server, which then counts what `validate` does."""

from pathlib import Path

import pytest

import eaglekit
from eaglekit import Code, Conversion, Decoding, Prompts, Runtime
from tests.engines.real.engines import SGLANG, VLLM_CPU
from tests.engines.real.running import LIMIT, NEW_TOKENS, interpreter, serving
from tests.support.paths import EXAMPLE
from tests.support.zoo import codes

pytestmark = pytest.mark.engine


def served(engine, draft, target, folder):
    """Convert the drafter, and run the command that is printed for it."""
    report = eaglekit.convert(draft, folder / "out", target, options=Conversion(engines=(engine.name,)))
    program, *arguments = engine.words(report.engines[0].launch, dtype="float32")
    program = Path(interpreter(engine.variable)).with_name(program)
    return serving([program, *arguments], engine.server_environment(folder))


def beside(url, target, *, limit=LIMIT, temperature=0):
    return eaglekit.validate(
        target,
        EXAMPLE,
        server=url,
        prompts=Prompts(limit=limit),
        decoding=Decoding(max_new_tokens=NEW_TOKENS, temperature=temperature),
        runtime=Runtime(dtype="float32"),
    )


def assert_same_length(report):
    print(report.server)
    assert report.passed
    assert report.server.acceptance_length == pytest.approx(report.acceptance.acceptance_length, rel=0.005)


def test_sglang(smollm2, tmp_path):
    with served(SGLANG, EXAMPLE, smollm2, tmp_path) as url:
        assert_same_length(beside(url, smollm2))


def test_vllm(smollm2, tmp_path):
    with served(VLLM_CPU, EXAMPLE, smollm2, tmp_path) as url:
        assert_same_length(beside(url, smollm2))
        sampled = beside(url, smollm2, limit=48, temperature=0.8)
    print(sampled.server)
    # The CPU build samples wrongly with a drafter on some processors. Where it does, it must get the blame.
    faulty = sampled.server.acceptance_length < 1 + (sampled.acceptance.acceptance_length - 1) / 2
    assert (sampled.server.blame, codes(sampled)) == (("engine", {Code.SERVER_DIFFERS}) if faulty else (None, set()))
