"""Counts the choices that the server has accepted, against `max_num_seqs` and `--max-queue`."""

import threading

from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.server.api_error import ApiError


class RequestQueue:
    """A request reserves its places before it is prepared. The engine counts it once it starts."""

    def __init__(self, loop: StepLoop, max_num_seqs: int, max_queue: int) -> None:
        self._loop, self._max_queue = loop, max_queue
        self.capacity = max_num_seqs + max_queue
        self._reserved: dict[object, int] = {}
        self._lock = threading.Lock()

    @property
    def preparing(self) -> int:
        return len(self._reserved)

    def reserve(self, request: object, choices: int) -> None:
        """Sets the number of places that `request` holds, or raises ApiError."""
        if choices > self.capacity:
            message = f"n and the prompts make {choices} choices, and the limit is {self.capacity}"
            raise ApiError(400, message, field="n")
        with self._lock:
            others = sum(self._reserved.values()) - self._reserved.get(request, 0)
            # Paused requests have as many places again, so that stalled readers do not fill these.
            others += self._loop.open_requests - min(self._loop.paused_requests, self.capacity)
            if others + choices > self.capacity:
                message = f"the queue of {self._max_queue} requests is full: try again later"
                raise ApiError(429, message, code="queue_full")
            self._reserved[request] = choices

    def release(self, request: object) -> None:
        with self._lock:
            self._reserved.pop(request, None)
