"""The engine's thread: receive, plan, run, commit."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from mbuild_runtime import _core
from mbuild_runtime.engine.image_scheduler import ImageScheduler
from mbuild_runtime.engine.request_state import Event, RequestState, is_last
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import Executor
from mbuild_runtime.protocol.results import EngineStats
from mbuild_runtime.speculation.speculator import Speculator, accepts
from mbuild_runtime.utils.arrays import Mask
from mbuild_runtime.utils.log import logger

_Spans = dict[int, tuple[int, int]]


class StepLoop:
    """Owns the scheduler and the executor. Other threads reach them only through its inbox."""

    def __init__(
        self,
        scheduler: _core.Scheduler,
        executor: Executor,
        images: ImageScheduler | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self._images, self._speculator = images, speculator
        self._drafts: dict[int, list[int]] = {}
        self._scheduler = scheduler
        self._executor = executor
        self._samplers: dict[int, object] = {}
        self._unfinished: tuple[_core.Step, _Spans] | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._masker = ThreadPoolExecutor(1, "mbuild-masks")
        self._ids = itertools.count()
        self._stopping = False
        self.stats = self._stats()

        # A request is in `_requests` from submit() on, so that it hears of the loop's end.
        self._lock = threading.Lock()
        self._requests: dict[int, RequestState] = {}
        self.end: MbuildError | None = None
        """Why the loop has stopped, once it has."""
        self._thread = threading.Thread(target=self._run, name="mbuild-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[RequestState]) -> list[int]:
        """The requests arrive together, between two steps. Returns their ids."""
        with self._lock:
            if self.end:
                raise MbuildError(*self.end.args)
            ids = [next(self._ids) for _ in requests]
            self._requests.update(zip(ids, requests, strict=True))
            self._inbox.put(partial(self._add, ids))
        return ids

    def cancel(self, ids: Iterable[int]) -> None:
        """Ids that have ended are passed over."""
        for request_id in ids:
            if request_id in self._requests:
                self._inbox.put(partial(self._remove, request_id))

    def fail(self, error: Exception) -> None:
        def stop() -> None:
            raise error

        self._inbox.put(stop)

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    def close(self) -> None:
        self._stopping = True
        self._wake()
        # The garbage collector may close an abandoned engine from any thread, this one included.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        end = MbuildError("the engine is closed")
        try:
            while not self._stopping:
                self._receive()
                if self._images and self._images.busy:
                    self._encode(self._images)
                if self._samplers or self._unfinished:
                    self._step()
        except Exception as error:
            end = MbuildError(f"the engine has failed: {type(error).__name__}: {error}")
            end.__cause__ = error
            logger.exception("the engine has failed")
        with self._lock:
            self.end = end
        while self._requests:
            self._requests.popitem()[1].listener(end)
        self._masker.shutdown()
        if self._images:
            self._images.close()
        if self._speculator:
            self._speculator.close()
        self._executor.close()

    def _busy(self) -> bool:
        return bool(self._samplers or self._unfinished or (self._images and self._images.busy))

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _stats(self) -> EngineStats:
        counts = self._scheduler.stats()
        if self._images:
            counts["waiting"] += self._images.waiting
            counts["encoded_images"] = self._images.encoded
        return EngineStats(**counts)

    def _receive(self) -> None:
        while not self._stopping and not (self._busy() and self._inbox.empty()):
            self._inbox.get()()
            self.stats = self._stats()

    def _add(self, ids: list[int]) -> None:
        for request_id in ids:
            job = self._requests[request_id].job
            if self._images and job.images:
                self._images.add(request_id, job)
            else:
                self._schedule(request_id, job.prompt)

    def _encode(self, images: ImageScheduler) -> None:
        for request_id, prompt in images.work(self._wake):
            if isinstance(prompt, MbuildError):
                self._requests[request_id].listener(prompt)
                self._remove(request_id)
            else:
                self._schedule(request_id, prompt)
        self.stats = self._stats()

    def _schedule(self, request_id: int, prompt: list[int]) -> None:
        job = self._requests[request_id].job
        self._samplers[request_id] = self._executor.sampler(job.prompt, job.params)
        self._scheduler.add(request_id, prompt, len(prompt) + job.max_tokens)
        if self._speculator:
            self._speculator.add(request_id, len(job.prompt), job.text_prompt)

    def _remove(self, request_id: int) -> None:
        if self._images:
            self._images.remove(request_id)
        if self._speculator:
            self._speculator.remove(request_id)
        self._scheduler.remove(request_id)
        self._samplers.pop(request_id, None)
        self._requests.pop(request_id, None)

    def _step(self) -> None:
        """On a GPU, a step is queued while the last one runs, and is finished next time."""
        if self._speculator:
            replies = {i: self._requests[i].tokens for i in self._samplers}
            self._drafts = dict(self._speculator.drafts(replies))
            for request_id, draft in self._drafts.items():
                self._scheduler.propose(request_id, draft)
        step = self._scheduler.plan()
        spans = step.sample_spans()
        samplers = [self._samplers[i] for i in spans]
        images = self._images.embeddings(step) if self._images else None
        if not step.requests:
            self._finish()
        elif self._executor.runs_ahead and not self._speculator:
            self._executor.forward(step, images)
            self._finish()
            self._executor.sample(samplers, self._start_masks(list(spans))())
            self._unfinished = step, spans
        else:
            masks = self._start_masks(list(spans))
            self._executor.forward(step, images)
            rows = [start for start, _ in spans.values()] if self._speculator else None
            self._executor.sample(samplers, masks(), rows)
            self._unfinished = step, spans
            self._finish()

    def _start_masks(self, ids: list[int]) -> Callable[[], Sequence[Mask]]:
        """They are computed beside the forward pass. Returns a function that waits for them."""
        requests = [self._requests.get(request_id) for request_id in ids]
        if not any(request and request.constrained for request in requests):
            return lambda: [None] * len(ids)
        return self._masker.submit(lambda: [r.mask() if r else None for r in requests]).result

    def _finish(self) -> None:
        if self._unfinished is None:
            return
        (step, spans), self._unfinished = self._unfinished, None
        events: list[tuple[int, RequestState, Event]] = []
        tokens = self._take_samples(spans, events)
        self._scheduler.commit([tokens.get(request_id, []) for request_id in step.requests])
        for request_id, _, event in events:
            if is_last(event):
                self._remove(request_id)

        # Listeners hear last, so that whoever has a result sees its pages free.
        self.stats = self._stats()
        for _, request, event in events:
            request.listener(event)

    def _take_samples(
        self, spans: _Spans, events: list[tuple[int, RequestState, Event]]
    ) -> dict[int, list[int]]:
        """A draft's rows are sampled in turn, and only while it has been right.

        So samplers, grammars and stops see kept tokens alone, and have nothing to undo.
        """
        tokens: dict[int, list[int]] = {request_id: [] for request_id in spans}
        going = list(spans)
        for turn in itertools.count():
            sampled, going = zip(going, self._executor.collect(), strict=True), []
            for request_id, sample in sampled:
                tokens[request_id].append(sample.token)
                if not (request := self._requests.get(request_id)):
                    continue  # it has ended since the plan
                if not request.tokens:
                    request.cached_tokens = self._scheduler.cached_tokens(request_id)
                drafted = spans[request_id][1] - spans[request_id][0] - 1
                right = turn < drafted and accepts(self._drafts[request_id][turn], sample.token)
                request.drafted_tokens += drafted if turn == 0 else 0
                request.accepted_tokens += right
                events.append((request_id, request, event := request.advance(sample)))
                if right and not is_last(event):
                    going.append(request_id)
            if not going:
                break
            samplers, masks = (
                [self._samplers[i] for i in going],
                [self._requests[i].mask() for i in going],
            )
            self._executor.sample(samplers, masks, [spans[i][0] + turn + 1 for i in going])
        return tokens
