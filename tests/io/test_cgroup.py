"""A container's limit on memory, as each version of cgroups shows it."""

import pytest
import torch

from eaglekit.io import cgroup
from eaglekit.nn.device import choose_dtype, free_bytes
from tests.support.sessions import session_of

GB = 10**9


@pytest.fixture
def contained(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroup, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(cgroup, "_MOUNT", tmp_path)

    return lay_out


STAT_2, STAT_1 = f"anon {GB}\nfile {3 * GB}\nshmem {GB}", f"rss 5\ncache {GB}\ntotal_rss {GB}\ntotal_shmem {GB}"
LAYOUTS = {
    "docker": ("0::/", {"memory.max": 7 * GB, "memory.stat": STAT_2}),
    "throttled": ("0::/", {"memory.max": "max", "memory.high": 7 * GB, "memory.stat": STAT_2}),
    "slurm": ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 7 * GB, "job/memory.stat": STAT_2}),
    "version 1": (
        "5:cpu:/\n4:memory:/docker/abc",
        {"memory/memory.limit_in_bytes": 7 * GB, "memory/memory.stat": STAT_1},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_limit_less_what_cannot_be_reclaimed(contained, layout):
    contained(*LAYOUTS[layout])
    assert cgroup.within_limits(64 * GB, 60 * GB) == (7 * GB, 5 * GB)
    assert cgroup.within_limits(4 * GB, GB) == (4 * GB, GB)


@pytest.mark.parametrize("membership", ["0::/", "4:memory:/", "nonsense"])
def test_without_a_limit(contained, membership):
    contained(membership, {"memory.max": "max", "memory/memory.limit_in_bytes": 1 << 63})
    assert cgroup.within_limits(64 * GB, 60 * GB) == (64 * GB, 60 * GB)


def test_batches_and_the_dtype_follow_it(contained, target):
    session, cpu = session_of(target), torch.device("cpu")
    unlimited = session.generator((1, 2), 3, 16).limits
    contained("0::/", {"memory.max": 2 * GB + 20_000_000, "memory.stat": STAT_2})
    assert free_bytes(cpu) == 20_000_000
    assert session.generator((1, 2), 3, 16).limits.kv_slots * session.model.kv_slot_bytes < 10_000_000
    assert unlimited.kv_slots * session.model.kv_slot_bytes > 20_000_000
    assert choose_dtype("auto", cpu, GB) is torch.bfloat16
