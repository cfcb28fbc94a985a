"""What this machine, or the container on it, lets a process use."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_threads(cgroup: Path = _CGROUP) -> int:
    threads = len(os.sched_getaffinity(0))
    match _words(cgroup / "cpu.max"):
        case [quota, period] if quota != "max":
            # Rounded down: spinning workers past the quota get the whole process throttled.
            return max(1, min(threads, int(quota) // int(period)))
    return threads


def available_memory(cgroup: Path = _CGROUP) -> int:
    words = _words(Path("/proc/meminfo"))
    available = int(words[words.index("MemAvailable:") + 1]) * 1024
    limit = next((int(word) for word in _words(cgroup / "memory.max") if word != "max"), math.inf)
    return int(min(available, limit))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
