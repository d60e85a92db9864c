"""Users' machines."""

import os

import numpy as np
import pytest
import torch
import triton

import nosa_tune
from nosa_tune.kernel_templates.cache import pinned
from nosa_tune.utils import host
from tests.support.kernels import DEVICE

MIB = 2**20
VERSIONS = {
    "0::/slurm/job\n": {
        "slurm/memory.max": 300 * MIB,
        "slurm/memory.current": 250 * MIB,
        "slurm/memory.stat": f"anon 5\ninactive_file {40 * MIB}\nactive_file {10 * MIB}",
        "slurm/job/memory.max": "max",
        "slurm/job/cpu.max": "50000 100000",
        "cpu.max": "max 100000",
    },
    # A container sees its own group as the root.
    "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n": {
        "memory/memory.limit_in_bytes": 300 * MIB,
        "memory/memory.usage_in_bytes": 250 * MIB,
        "memory/memory.stat": f"total_inactive_file {50 * MIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("membership", VERSIONS, ids=["v2", "v1"])
def test_a_cgroups_limits_count(tmp_path, monkeypatch, membership):
    model = nosa_tune.load("tiny", offload=True)
    for name, contents in (VERSIONS[membership] | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(contents))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    assert (host.free_memory(), host.cores()) == (100 * MIB, 1)
    with pytest.raises(nosa_tune.CapacityError, match=r"0\.1 GiB is free"):
        model.new_cache(max_len=2**18)


@pytest.mark.gpu
def test_a_failed_pinning_leaves_cuda_usable(monkeypatch):
    monkeypatch.setattr(pinned, "_PORTABLE_AND_MAPPED", 0xF000)
    with pytest.raises(nosa_tune.CapacityError, match="refused to pin"):
        pinned.host_empty((1024,), torch.float32, DEVICE)
    assert torch.ones(3, device=DEVICE).sum().item() == 3


def test_an_interpreter_that_cannot_work_with_this_numpy_says_so(monkeypatch, db):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(np, "__version__", "2.4.1")
    with pytest.raises(nosa_tune.InputError, match=r"numpy<2\.4"):
        nosa_tune.tune("tiny", device="cpu")
    assert not db.exists()
