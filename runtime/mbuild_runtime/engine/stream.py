"""Carries deltas from the engine's thread to a reader on an event loop."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable

from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.engine.request_state import Event
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.protocol.results import Delta

Observer = Callable[[int, Event], None]

MAX_UNREAD_BYTES = 32 * 2**20
STALLED_SECONDS = 2
_DELTA_BYTES, _LOGPROB_BYTES = 600, 112


def delta_bytes(delta: Delta) -> int:
    """Estimates the memory that a delta holds until it is read."""
    logprobs = sum(len(row) + 1 for row in delta.logprobs) if delta.logprobs else 0
    return _DELTA_BYTES + _LOGPROB_BYTES * logprobs


async def stream_jobs(
    loop: StepLoop, submit: Callable[[Observer], list[int]], observer: Observer | None
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Starts jobs with `submit`, which takes their listener. Yields each delta with its index.

    If a job fails or the stream is closed, the other jobs are cancelled. `observer` is called
    with each event on the step thread, however slowly the stream is read. It may raise
    MbuildError, which fails the job.
    """
    backlog = _Backlog(loop, observer)
    backlog.ids = ids = submit(backlog.put)
    remaining = len(ids)
    try:
        while remaining:
            index, event = await backlog.get()
            if isinstance(event, MbuildError):
                raise event
            remaining -= event.result is not None
            yield index, event
    finally:
        loop.cancel(ids)


class _Backlog:
    """The events that a reader has not taken yet.

    If the reader falls far behind, or stalls while other requests wait, its jobs are paused and
    give up their places in the batch. They resume once it has caught up, so it loses nothing.
    """

    def __init__(self, loop: StepLoop, observer: Observer | None) -> None:
        self.ids: list[int] = []
        self._loop, self._observer = loop, observer
        self._event_loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] | None = None
        """The future that the reader waits for, while there is no event."""
        self._lock = threading.Lock()
        self._events: deque[tuple[int, Event, int]] = deque()
        self._bytes, self._unread_since = 0, 0.0
        self._is_paused = self._has_failed = False

    def put(self, index: int, event: Event) -> None:
        try:
            if self._observer:
                self._observer(index, event)
        except MbuildError as error:
            event = error
        with self._lock:
            if self._has_failed:
                return
            if isinstance(event, MbuildError):
                self._has_failed, size = True, 0
                self._loop.cancel(self.ids)  # the reader may be slow to reach the error
            else:
                size = delta_bytes(event)
            if not self._events:
                self._unread_since = time.monotonic()
            elif self.ids and not self._is_paused and self._is_behind():
                self._is_paused = True
                self._loop.pause(self.ids)
            self._events.append((index, event, size))
            self._bytes += size
            arrival, self._arrival = self._arrival, None
        if arrival:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                self._event_loop.call_soon_threadsafe(_wake, arrival)

    async def get(self) -> tuple[int, Event]:
        with self._lock:
            self._arrival = arrival = None if self._events else self._event_loop.create_future()
            if arrival and self._is_paused:
                self._is_paused = False
                self._loop.resume(self.ids)
        if arrival:
            await arrival
        else:
            await asyncio.sleep(0)  # a reader with a backlog must not starve other tasks
        with self._lock:
            index, event, size = self._events.popleft()
            self._bytes -= size
            self._unread_since = time.monotonic()
        return index, event

    def _is_behind(self) -> bool:
        if self._bytes > MAX_UNREAD_BYTES:
            return True
        is_stalled = time.monotonic() - self._unread_since > STALLED_SECONDS
        return is_stalled and self._loop.stats.waiting > 0


def _wake(arrival: asyncio.Future[None]) -> None:
    if not arrival.cancelled():
        arrival.set_result(None)
