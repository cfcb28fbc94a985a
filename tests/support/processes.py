"""Finds a process's grammar workers, and measures their memory."""

import re
from contextlib import suppress
from pathlib import Path


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has ended
            if int(path.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(path.parent.name))
    return found


def workers(pid):
    """Returns the children of `pid`'s fork server."""
    return [worker for child in children(pid) for worker in children(child)]


def private_bytes(pid):
    """Returns the memory that a process shares with no other, or 0 if it has ended."""
    with suppress(OSError):
        if found := re.search(
            r"Private_Dirty:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()
        ):
            return int(found[1]) * 1024
    return 0
