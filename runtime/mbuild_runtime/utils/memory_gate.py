"""Lets threads do memory-hungry work in order of arrival, within a number of bytes."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from mbuild_runtime.utils.cancellation import raise_if_cancelled

_CANCEL_POLL_SECONDS = 0.2


class MemoryGate:
    def __init__(self, capacity: int) -> None:
        self._capacity = self._free = capacity
        self._waiting: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Waits until `size` bytes are free, unless the request is cancelled first."""
        assert size <= self._capacity
        turn = threading.Event()
        with self._lock:
            self._waiting.append(turn)
        try:
            while not self._take(turn, size):
                turn.wait(_CANCEL_POLL_SECONDS)
                raise_if_cancelled()
        finally:
            with self._lock:
                self._waiting.remove(turn)
                self._wake_first()
        try:
            yield
        finally:
            with self._lock:
                self._free += size
                self._wake_first()

    def _take(self, turn: threading.Event, size: int) -> bool:
        with self._lock:
            turn.clear()
            if self._waiting[0] is not turn or size > self._free:
                return False
            self._free -= size
            return True

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()
