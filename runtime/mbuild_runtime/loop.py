"""The engine's thread: receive, plan, run, commit."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial

from mbuild_runtime import _core
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.cpu import CpuExecutor
from mbuild_runtime.request import Event, Request, is_last
from mbuild_runtime.results import EngineStats


class StepLoop:
    """Owns the scheduler and the executor. Other threads reach them only through its inbox."""

    def __init__(self, scheduler: _core.Scheduler, executor: CpuExecutor) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._samplers: dict[int, _core.Sampler] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._ids = itertools.count()
        self._stopping = False
        self.stats = EngineStats(**scheduler.stats())

        # A request is in `_requests` from submit() on, so that it hears of the loop's end.
        self._lock = threading.Lock()
        self._requests: dict[int, Request] = {}
        self._end: MbuildError | None = None
        self._thread = threading.Thread(target=self._run, name="mbuild-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request]) -> list[int]:
        """The requests arrive together, between two steps. Returns their ids."""
        with self._lock:
            if self._end:
                raise MbuildError(*self._end.args)
            ids = [next(self._ids) for _ in requests]
            self._requests.update(zip(ids, requests, strict=True))
            self._inbox.put(partial(self._add, ids))
        return ids

    def cancel(self, ids: Iterable[int]) -> None:
        """Ids that have ended are passed over."""
        for request_id in ids:
            if request_id in self._requests:
                self._inbox.put(partial(self._remove, request_id))

    def close(self) -> None:
        self._stopping = True
        self._inbox.put(lambda: None)
        # The garbage collector may close an abandoned engine from any thread, this one included.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        end = MbuildError("the engine is closed")
        try:
            while not self._stopping:
                self._receive()
                if self._samplers:
                    self._step()
        except Exception as error:
            end = MbuildError(f"the engine has failed: {type(error).__name__}: {error}")
            end.__cause__ = error
        with self._lock:
            self._end = end
        del self._executor  # frees the pool and unmaps the weights
        while self._requests:
            self._requests.popitem()[1].listener(end)

    def _receive(self) -> None:
        while not self._stopping and not (self._samplers and self._inbox.empty()):
            self._inbox.get()()
            self.stats = EngineStats(**self._scheduler.stats())

    def _add(self, ids: list[int]) -> None:
        for request_id in ids:
            job = self._requests[request_id].job
            self._samplers[request_id] = self._executor.sampler(job.prompt, job.params)
            self._scheduler.add(request_id, job.prompt, len(job.prompt) + job.max_tokens)

    def _remove(self, request_id: int) -> None:
        self._scheduler.remove(request_id)
        self._samplers.pop(request_id, None)
        self._requests.pop(request_id, None)

    def _step(self) -> None:
        step = self._scheduler.plan()
        spans = list(itertools.pairwise(step.sample_offsets))
        sampled = [i for i, (start, end) in zip(step.requests, spans, strict=True) if end > start]
        samples = self._executor.run(step, [self._samplers[i] for i in sampled])

        events: list[tuple[Request, Event]] = []
        for request_id, sample in zip(sampled, samples, strict=True):
            request = self._requests[request_id]
            if not request.tokens:
                request.cached_tokens = self._scheduler.cached_tokens(request_id)
            events.append((request, request.advance(sample)))
        self._scheduler.commit([[s.token for s in samples[start:end]] for start, end in spans])
        for request_id, (_, event) in zip(sampled, events, strict=True):
            if is_last(event):
                self._remove(request_id)

        # Listeners hear last, so that whoever has a result sees its pages free.
        self.stats = EngineStats(**self._scheduler.stats())
        for request, event in events:
            request.listener(event)
