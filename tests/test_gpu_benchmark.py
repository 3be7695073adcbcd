"""`python -m benchmarks.gpu`, rehearsed without a GPU."""

import os
import subprocess
import sys
import threading
from collections import Counter
from multiprocessing import get_context

import pytest
import torch

from benchmarks import gpu, large
from benchmarks.generated import dimensions_of_8b
from tests.support import processes
from tests.support.paths import ROOT
from tests.support.simulated_gpu import simulated_gpus

EXTRAS = ("bitsandbytes", "datasets", "execnet", "hypothesis", "jsonschema", "pypi_simple", "xdist", "xgrammar")


@pytest.mark.slow
def test_it_needs_no_extra_but_pytest():
    program = f"""
import multiprocessing, sys
sys.modules.update(dict.fromkeys({EXTRAS}))
multiprocessing.get_context = lambda _, fork=multiprocessing.get_context("fork"): fork  # spares the imports
from benchmarks.gpu import main
main()
"""
    run = subprocess.run(
        [sys.executable, "-c", program, "tests", "--device", "cpu", "--small"],
        cwd=ROOT,
        env=processes.environment(PYTEST_ADDOPTS="-k 'refilled and qwen3 and not moe'"),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (run.returncode, "| The GPU tests | 1 passed | All pass |" in run.stdout) == (0, True), run.stderr


def test_a_part_that_fails_dies_or_hangs_costs_only_its_own_rows(monkeypatch, tmp_path):
    def raises(_):
        yield "first", "1", "1", True
        raise RuntimeError("CUDA error | 700\nand more")

    parts = {"raises": raises, "dies": lambda _: os._exit(9), "works": lambda _: [("last", "2", "2", True)]}
    monkeypatch.setattr(gpu, "PARTS", parts | {"hangs": lambda _: threading.Event().wait()})
    monkeypatch.setattr(gpu.multiprocessing, "get_context", lambda _: get_context("fork"))  # which keeps these parts
    setup = gpu.Setup(torch.device("cpu"), True, tmp_path)
    gpu.run_side_by_side(["hangs"], setup, 0.5)
    for name in parts:
        gpu.run_side_by_side([name], setup, 60)
    assert setup.table.read_text().splitlines() == [
        "| The part `hangs` | Stopped for lack of time: run it alone | Ends, **missed** |",
        "| first | 1 | 1 |",
        "| The part `raises` | RuntimeError: CUDA error / 700 | Runs, **missed** |",
        "| The part `dies` | Its process ended with 9 | Runs, **missed** |",
        "| last | 2 | 2 |",
    ]


def test_fused_layers_are_timed_against_plain_ones(monkeypatch, tmp_path):
    """A kernel takes a second here."""
    record = large.record

    def counting(model, requests, _):
        gpus.kernels = Counter()
        return record(model, requests[:1], 1)[0], gpus.kernels.total()

    monkeypatch.setattr(large, "record", counting)
    config = dimensions_of_8b("qwen3", small=True) | {"num_hidden_layers": 6}
    with simulated_gpus() as gpus:
        _, measured, _, is_met = gpu.fusion_row("Qwen3", config, gpu.Setup(torch.device("cuda", 0), True, tmp_path))
    assert is_met
    assert float(measured.split()[0]) < 0.7
