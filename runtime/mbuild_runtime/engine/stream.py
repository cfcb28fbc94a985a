"""Carries deltas from the engine's thread to a reader on an event loop."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence

from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.request_state import Event
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.protocol.results import Delta

Observer = Callable[[int, Event], None]

DELTA_BYTES = 600
"""The memory of a delta that waits for its reader, apart from what its result also holds."""
_TOKEN_BYTES, _LOGPROB_BYTES = 64, 112


def held_bytes(delta: Delta) -> int:
    """Estimates the memory that a delta adds to its reply, `DELTA_BYTES` included."""
    logprobs = sum(len(row) + 1 for row in delta.logprobs) if delta.logprobs else 0
    return DELTA_BYTES + _TOKEN_BYTES * len(delta.token_ids) + _LOGPROB_BYTES * logprobs


async def stream_jobs(
    submit: Callable[[Sequence[Job], Observer], list[int]],
    cancel: Callable[[list[int]], None],
    jobs: Sequence[Job],
    observer: Observer | None,
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Runs the jobs, and yields each delta with its job's index.

    If a job fails or the stream is closed, the other jobs are cancelled. `observer` is called
    with each event on the step thread, however slowly the stream is read. It may
    raise MbuildError, which fails the job.
    """
    events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
    event_loop = asyncio.get_running_loop()

    def listen(index: int, event: Event) -> None:
        try:
            if observer:
                observer(index, event)
        except MbuildError as error:
            event = error
        with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
            event_loop.call_soon_threadsafe(events.put_nowait, (index, event))

    ids, remaining = submit(jobs, listen), len(jobs)
    try:
        while remaining:
            if not events.empty():
                await asyncio.sleep(0)  # a reader with a backlog must not starve other tasks
            index, event = await events.get()
            if isinstance(event, MbuildError):
                raise event
            remaining -= event.result is not None
            yield index, event
    finally:
        cancel(ids)
