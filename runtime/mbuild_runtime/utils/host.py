"""The cores, memory and cache folder that this process may use, within its container's limits."""

import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_threads(cgroup: Path = _CGROUP) -> int:
    threads = len(os.sched_getaffinity(0))
    cgroup_v1 = _words(cgroup / "cpu/cpu.cfs_quota_us") + _words(cgroup / "cpu/cpu.cfs_period_us")
    match _words(cgroup / "cpu.max") or cgroup_v1:
        case [quota, period] if quota.isdigit():
            # Round down, because spinning workers that exceed the quota throttle the whole process.
            return max(1, min(threads, int(quota) // int(period)))
    return threads


def available_memory(cgroup: Path = _CGROUP) -> int:
    words = _words(Path("/proc/meminfo"))
    available = int(words[words.index("MemAvailable:") + 1]) * 1024
    limits = _words(cgroup / "memory.max") + _words(cgroup / "memory/memory.limit_in_bytes")
    return min([available, *(int(limit) for limit in limits if limit.isdigit())])


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mbuild")


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
