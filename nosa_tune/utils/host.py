"""The memory and cores that this process may use, which Docker or Slurm can limit."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# In each version of cgroups: the limit, the usage, and the page cache within it, which can be given
# up.
_MEMORY = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for limit_file, usage_file, page_cache_stats in _MEMORY:
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                room = int((group / limit_file).read_text()) - int((group / usage_file).read_text())
                stats = dict(
                    line.split() for line in (group / "memory.stat").read_text().splitlines()
                )
                page_cache = sum(int(stats.get(name, 0)) for name in page_cache_stats)
                free = min(free, max(room + page_cache, 0))
    return free


def cores() -> int:
    count = len(os.sched_getaffinity(0))
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                words = [word for file in files for word in (group / file).read_text().split()]
                quota, period = map(int, words)
                if quota > 0:
                    count = min(count, math.ceil(quota / period))
    return count


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, each of which may have a limit."""
    if not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (path, *path.parents))
