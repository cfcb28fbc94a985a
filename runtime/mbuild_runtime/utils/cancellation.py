"""Stops the preparation of a request, on whichever thread it runs, once its client has left."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mbuild_runtime.errors import InputError

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Makes `raise_if_cancelled` raise in this block, once another thread has set `event`."""
    token = _cancelled.set(event)
    try:
        yield
    finally:
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    """Slow work calls this between its pieces, and while it waits."""
    if (event := _cancelled.get()) and event.is_set():
        raise InputError("the request was cancelled before it ran")
