import gc
import itertools
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from eaglekit.cli.main import main
from eaglekit.nn import device, memory
from tests.support.drafters import save
from tests.support.hub import download_or_skip
from tests.support.large import LARGE
from tests.support.paths import SHARED, SMOLLM2
from tests.support.runs import training_run
from tests.support.zoo import Zoo

try:
    import hypothesis
except ImportError:  # the GPU tests run without the test extra
    hypothesis = None

# Tiny models gain nothing from threads, and a process that has started none can safely fork.
torch.set_num_threads(1)


def pytest_configure(config):
    """Property tests are seeded, and longer under `-m slow`. EAGLEKIT_EXAMPLES makes them a random fuzzing run."""
    if not hypothesis:
        return
    random_examples = int(os.environ.get("EAGLEKIT_EXAMPLES", "0"))
    hypothesis.settings.register_profile(
        "eaglekit",
        max_examples=random_examples or (60 if config.option.markexpr.startswith("slow") else 15),
        derandomize=not random_examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("eaglekit")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as slow the cases that `quick` leaves out, and lets `-m slow` repeat the property tests."""
    for function, group in itertools.groupby(items, key=lambda item: item.function):
        cases = list(group)
        if quick := cases[0].get_closest_marker("quick"):
            (count,) = quick.args
            kept = [cases[index * (len(cases) - 1) // max(count - 1, 1)] for index in range(count)]
            cases = [case for case in cases if case not in kept]
        elif not (config.option.markexpr.startswith("slow") and hypothesis.is_hypothesis_test(function)):
            continue
        for case in cases:
            case.add_marker("slow")


def pytest_collection_finish():
    """The collector would otherwise walk torch's and transformers' objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # triton would list what is left as leaks


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EAGLEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("EAGLEKIT_DEBUG", "1")  # an unexpected exception fails its test instead of becoming a finding
        yield


@pytest.fixture(autouse=True, scope="session")
def _toy_memory():
    """A tiny model is streamed or spread only in less than a megabyte. There the program's own needs are left out."""

    def is_toy(placement):
        return min(placement.limits.get(placement.device, 1 << 20), device.free_bytes(placement.device)) < 1 << 20

    def unless_toy(function):
        return lambda placement, need: placement if is_toy(placement) else function(placement, need)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "require_memory", unless_toy(memory.require_memory))
        patch.setattr(memory, "reserving", unless_toy(memory.reserving))
        yield


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """EAGLEKIT_TRAINED names a folder in which several runs of the same tests share their drafters."""
    own = tmp_path_factory.getbasetemp()
    of_all_workers = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    return Zoo(
        tmp_path_factory.mktemp("zoo"), trained=Path(os.environ.get("EAGLEKIT_TRAINED", of_all_workers / "trained"))
    )


@pytest.fixture(scope="session")
def target(zoo):
    return zoo.target("llama")[1]


@pytest.fixture(scope="session")
def pair(zoo):
    return zoo.pair("llama", "eagle3")


@pytest.fixture(scope="session")
def run(zoo, pair):
    """A training run's folder, to be left as it is."""
    return training_run(zoo.root / "run", pair)


@pytest.fixture(scope="session")
def unservable(zoo, pair):
    """Drafters that are accepted well as trained."""
    qwen2 = zoo.pair("llama", "eagle1-qwen2")
    for_sglang = {"architectures": ["Qwen2ForCausalLMEagle"], "max_position_embeddings": 512}  # too short for it
    return {
        "no engine": save(zoo.root / "no-engine", qwen2.config | for_sglang, qwen2.weights),
        "only an old release": save(zoo.root / "only-old", pair.config | {"num_hidden_layers": 2}, pair.weights),
    }


@pytest.fixture
def as_if_large(monkeypatch):
    """The speed-up is estimated as for an 8B target, whatever is measured."""
    monkeypatch.setattr("eaglekit.measure.estimate.target_cost", lambda _: LARGE)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the folder ../shared, with its trained drafters and public data")
    return SHARED


@pytest.fixture(scope="session")
def smollm2():
    return str(download_or_skip(SMOLLM2))


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def text(self):
        return self.out + self.err

    @property
    def words(self):
        """Stdout, wherever its lines were wrapped."""
        return " ".join(self.out.split())


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the program in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["eaglekit", *map(str, arguments)])
        monkeypatch.setattr("eaglekit.cli.main._tune_process", lambda: None)
        capsys.readouterr()
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as exit:
            main()
        signal.signal(signal.SIGTERM, handler)
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run
