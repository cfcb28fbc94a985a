"""Cancellation of asyncio work, for the front ends whose clients can go away."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def run_until(work: Coroutine[Any, Any, None], *, stop: Coroutine[Any, Any, None]) -> bool:
    """Runs `work`, and cancels it if `stop` finishes first. Returns whether `work` finished."""
    stop_task, work_task = asyncio.create_task(stop), asyncio.create_task(work)
    try:
        await asyncio.wait([stop_task, work_task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stop_task.cancel()
        work_task.cancel()
    if work_task.done():
        work_task.result()  # raises the work's exception, if it had one
    return work_task.done()
