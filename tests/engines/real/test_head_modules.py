"""The stored facts of each head's class are the installed engines', and eaglekit reads ignore lists as they do."""

import pytest

from eaglekit.engines.catalogue import select_releases
from eaglekit.engines.mtp.facts import stored_values
from tests.engines.real.engines import SGLANG, VLLM_GPU
from tests.engines.real.head_lists import disagreements, lists_for
from tests.engines.real.running import interpreter
from tools.head_modules.asking import ask
from tools.head_modules.probe.models import FAMILIES

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("engine", [VLLM_GPU, SGLANG], ids=["vllm", "sglang"])]


def test_the_stored_facts(engine):
    release = select_releases([engine.name]).releases[0]
    stored = {key: stored_values(release.engine, release.version, key) for key in FAMILIES}
    assert ask(release.engine, interpreter(engine.variable)) == stored


def test_ignore_lists(engine):
    release = select_releases([engine.name]).releases[0]
    lists = {key: pairs for key in FAMILIES if (pairs := lists_for(release, key))}
    answers = ask(release.engine, interpreter(engine.variable), lists=lists)
    differing = [
        (key, *pair, found)
        for key, pairs in lists.items()
        for pair, plain in zip(pairs, answers[key]["plain"], strict=True)
        if (found := disagreements(release, key, *pair, plain))
    ]
    assert differing == []
