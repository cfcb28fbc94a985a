"""A lock between processes, so that only one of them writes a folder that all of them need."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mbuild.utils.progress import note


@contextmanager
def exclusive_lock(path: Path, folder: Path) -> Iterator[None]:
    """Holds the lock file `path`, which guards `folder`. A process that dies releases its lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"waiting for another process to write {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
