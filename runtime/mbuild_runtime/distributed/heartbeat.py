"""Notices a rank that has stopped, even while the engine is idle.

Each rank beats once a second from a thread of its own, however long its step takes. A rank that
rank 0 started beats on a pipe, and one that torchrun started beats in torchrun's store.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

SILENT_SECONDS = 20


def silence(rank: int) -> str:
    return f"rank {rank} has not responded for {SILENT_SECONDS} s"


def beat_until_closed(pipe: Connection) -> None:
    """Beats until the other end of the pipe is closed."""
    with suppress(OSError):
        while not pipe.poll(1):
            pipe.send_bytes(b"")


def wait_for_silence(pipe: Connection) -> bool:
    """Returns True once the beats stop, or False once the other end of the pipe is closed."""
    with suppress(EOFError, OSError):
        # Seconds are counted and not read from a clock, since this process may be suspended too.
        while any(pipe.poll(1) for _ in range(SILENT_SECONDS)):
            pipe.recv_bytes()
        return True
    return False


class StoreHeartbeat:
    """One rank's beats in a `torch.distributed.Store`, or rank 0's watch over them."""

    def __init__(self, store: Any) -> None:
        self._store, self._closed = store, threading.Event()
        self._thread: threading.Thread | None = None

    def beat(self, rank: int) -> None:
        def run() -> None:
            with suppress(RuntimeError):  # the store has closed
                while not self._closed.wait(1):
                    self._store.add(str(rank), 1)

        self._start(run)

    def watch(self, ranks: int, fail: Callable[[str], None]) -> None:
        def run() -> None:
            beats, silent = [0] * ranks, [0] * ranks
            with suppress(RuntimeError):
                while not self._closed.wait(1):
                    for rank in range(1, ranks):
                        before, beats[rank] = beats[rank], self._store.add(str(rank), 0)
                        silent[rank] = silent[rank] + 1 if beats[rank] == before else 0
                        if silent[rank] >= SILENT_SECONDS:
                            fail(silence(rank))
                            return

        self._start(run)

    def close(self) -> None:
        """Joins the thread. One that is inside torch while Python exits would abort the process."""
        self._closed.set()
        if self._thread:
            self._thread.join(SILENT_SECONDS)

    def _start(self, run: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=run, name="mbuild-ranks", daemon=True)
        self._thread.start()
