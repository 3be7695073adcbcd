"""Several processes share the prompts, and give one process's counters."""

import json
import os
import subprocess
import sys

import pytest

import eaglekit
from eaglekit import Decoding, Prompts
from eaglekit.target.generate.generator import Generator
from tests.support import processes
from tests.support.training import loopback, workers
from tests.support.zoo import NEW_TOKENS, counters, runtime


@pytest.mark.slow
def test_torchrun_gives_one_processs_counters(zoo, pair):
    address = loopback()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={address['MASTER_PORT']}", "-m", "eaglekit"]
    flags = ["validate", "--trace", zoo.trace(), "--draft", pair.draft, "--device", "cpu", "--format", "json"]
    done = subprocess.run([*launcher, *flags], env=processes.environment(**address), capture_output=True, check=True)
    assert json.loads(done.stdout)["acceptance"] == zoo.validate(pair).to_dict()["acceptance"]


def test_workers_share_the_prompts_and_none_may_die(zoo, pair, tmp_path):
    def record(out):
        options = {"prompts": Prompts(file=zoo.prompts), "decoding": Decoding(max_new_tokens=NEW_TOKENS)}
        return eaglekit.record(pair.target, out, runtime=runtime(), distribute=True, **options)

    def validate(**options):
        return zoo.validate(pair, options={"distribute": True}, **options)

    sampled = counters(zoo.validate(pair, temperature=0.8))
    for live in (False, True):
        assert workers(*[lambda live=live: counters(validate(temperature=0.8, live=live)) != sampled] * 2) == [0, 0]

    assert workers(*[lambda: record(tmp_path / "trace").exit_code] * 2) == [0, 0]
    assert counters(eaglekit.validate(None, pair.draft, trace=tmp_path / "trace")) == counters(zoo.validate(pair))
    assert os.listdir(tmp_path) == ["trace"]

    def dying(job):
        Generator.generate = lambda *_: os._exit(9)
        return job()

    for job in (lambda: validate().exit_code, lambda: record(tmp_path / "short").exit_code):
        assert workers(job, lambda job=job: dying(job)) == [2, 9]
    assert not (tmp_path / "short").exists()
    assert workers(lambda: validate().exit_code, lambda: validate(seed=5).exit_code) == [2, 2]
