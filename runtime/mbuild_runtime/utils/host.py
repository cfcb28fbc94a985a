"""The cores, memory and cache folder that this process may use, within its container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For cgroup v2 and then v1: the files of the limits, the file of the usage, and the entries of
# memory.stat that the kernel reclaims before it kills a process.
_MEMORY_FILES = (
    (
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def usable_threads(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    threads = len(os.sched_getaffinity(0))
    for group in _groups(cgroup, membership, "cpu"):
        cgroup_v1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or cgroup_v1:
            case [quota, period] if quota.isdigit():
                # Round down: spinning workers that exceed the quota throttle the whole process.
                threads = max(1, min(threads, int(quota) // int(period)))
    return threads


def available_memory(cgroup: Path = _CGROUP, membership: Path = _MEMBERSHIP) -> int:
    """Returns the bytes that are free or hold only cached files, such as an engine's weights."""
    available = _entry(_words(Path("/proc/meminfo")), "MemAvailable:") * 1024
    for group in _groups(cgroup, membership, "memory"):
        for limit_files, usage_file, reclaimable in _MEMORY_FILES:
            limits = [int(w) for name in limit_files for w in _words(group / name) if w.isdigit()]
            if limits:
                statistics = _words(group / "memory.stat")
                cached = sum(_entry(statistics, name) for name in reclaimable)
                used = max(sum(map(int, _words(group / usage_file))) - cached, 0)
                available = min(available, max(min(limits) - used, 0))
    return available


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mbuild")


def _groups(cgroup: Path, membership: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, whose limits all apply.

    A container may have its own cgroup mounted as the root, so some of the folders may not exist.
    """
    lines = membership.read_text().splitlines() if membership.exists() else []
    paths = {
        name: Path(path.lstrip("/"))
        for _, names, path in (line.split(":", 2) for line in lines)
        for name in names.split(",")
    }
    for name in ("", controller):  # cgroup v2 has one tree, and names no controller
        own = paths.get(name, Path())
        yield from (cgroup / name / each for each in (own, *own.parents))


def _entry(words: list[str], name: str) -> int:
    return int(words[words.index(name) + 1]) if name in words else 0


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # the file is absent, or is in a cgroup that this user cannot read
        return []
