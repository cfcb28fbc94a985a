"""Bounds the memory that all open requests, or all of their replies, hold at once."""

import threading
from collections.abc import Sequence

from mbuild_runtime.engine.job import Job
from mbuild_runtime.protocol.results import Delta
from mbuild_runtime.server.failures import MemoryBudgetError
from mbuild_runtime.utils.units import format_bytes

_LISTED_TOKEN_BYTES, _SCHEDULED_TOKEN_BYTES, _OUTPUT_TOKEN_BYTES, _LOGPROB_BYTES = 40, 8, 64, 13


def prompt_bytes(jobs: Sequence[Job]) -> int:
    """Estimates the memory of the jobs' prompts, with their log-probabilities if they want them."""
    listed = sum({id(job.prompt): len(job.prompt) for job in jobs}.values())
    scheduled = sum(len(job.prompt) for job in jobs)
    scored = [job for job in jobs if job.params.prompt_logprobs is not None]
    logprobs = sum(len(job.prompt) * (int(job.params.prompt_logprobs or 0) + 2) for job in scored)
    return (
        _LISTED_TOKEN_BYTES * listed
        + _SCHEDULED_TOKEN_BYTES * scheduled
        + _LOGPROB_BYTES * logprobs
    )


def result_bytes(delta: Delta) -> int:
    """Estimates the memory that a delta adds to its result, which is held until the reply ends."""
    logprobs = sum(map(len, delta.logprobs)) if delta.logprobs else 0
    return _OUTPUT_TOKEN_BYTES * len(delta.token_ids) + _LOGPROB_BYTES * logprobs


class MemoryBudget:
    """Its last quarter is kept for small claims, so that a few large ones cannot shut them out."""

    def __init__(self, holders: str, limit: int) -> None:
        self.used = 0
        self._holders, self._limit = holders, limit
        self._small_claim, self._limit_for_large = limit // 256, limit * 3 // 4
        self._lock = threading.Lock()

    def add(self, claim: "Claim", size: int) -> None:
        with self._lock:
            if claim.closed:
                return
            is_small = claim.size + size <= self._small_claim
            if size > 0 and self.used + size > (self._limit if is_small else self._limit_for_large):
                raise MemoryBudgetError(
                    f"the server's {format_bytes(self._limit)} for {self._holders} is full, and "
                    f"this one needs {format_bytes(claim.size + size)} or more: try again later "
                    "or with a smaller request, or raise --max-buffer-bytes"
                )
            claim.size += size
            self.used += size

    def release(self, claim: "Claim") -> None:
        with self._lock:
            self.used -= claim.size
            claim.size, claim.closed = 0, True


class Claim:
    """One request's share of a budget. Any thread may use it."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size, self.closed = 0, False

    def add(self, size: int) -> None:
        """Takes `size` more bytes or raises MemoryBudgetError. A negative size gives bytes back."""
        self._budget.add(self, size)

    def close(self) -> None:
        self._budget.release(self)
