"""The step loop, which runs on the engine's thread: receive, plan, run, commit."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mbuild_runtime import _core
from mbuild_runtime.engine.batch import Batch
from mbuild_runtime.engine.image_scheduler import ImageScheduler
from mbuild_runtime.engine.prompt_scores import PromptScores, score_prompts
from mbuild_runtime.engine.request_state import RequestState, is_last
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import Executor
from mbuild_runtime.grammar.compiler import GrammarCompiler
from mbuild_runtime.grammar.masks import MaskFiller
from mbuild_runtime.protocol.results import EngineStats
from mbuild_runtime.speculation.draft_state import DraftRequest
from mbuild_runtime.speculation.speculator import Speculator
from mbuild_runtime.utils.log import logger

_MASK_POLL_SECONDS = 0.002


class StepLoop:
    """Owns the scheduler and the executor. Other threads reach them only through its inbox."""

    def __init__(
        self,
        scheduler: _core.Scheduler,
        executor: Executor,
        images: ImageScheduler | None = None,
        speculator: Speculator | None = None,
        grammars: GrammarCompiler | None = None,
    ) -> None:
        self._scheduler, self._executor = scheduler, executor
        scheduler.limit_logit_rows(executor.max_logit_rows)
        self._images, self._speculator = images, speculator
        self._grammars, self._masks = grammars, MaskFiller()
        self._late: dict[int, RequestState] = {}
        """The requests that sit out until their grammar's mask has come."""
        # With speculation, the next step depends on how many draft tokens this one accepts.
        self._runs_ahead = executor.runs_ahead and speculator is None
        self._in_flight: Batch | None = None
        """The step that is running on the GPU, and is not yet committed."""
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._ids = itertools.count()
        self._stopping = False
        self.busy_since: float | None = None
        """The `time.monotonic()` at which the current step began, or None while idle."""
        self.stats = self._stats()

        self._lock = threading.Lock()
        self._requests: dict[int, RequestState] = {}
        """Every open request, from submit() on, so that it is told if the loop stops."""
        self._scheduled: dict[int, RequestState] = {}
        """The open requests that are in the scheduler."""
        self._unstarted: set[int] = set()
        """The scheduled requests that no step has held yet."""
        self._prompts: dict[int, list[int]] = {}
        """The scheduler's prompt for each scheduled or paused request."""
        self.end: MbuildError | None = None
        """The reason that the loop has stopped, or None while it runs."""
        self.thread = threading.Thread(target=self._main, name="mbuild-engine", daemon=True)
        self.thread.start()

    def submit(self, requests: list[RequestState]) -> list[int]:
        """Queues requests, which arrive together between two steps. Returns their ids."""
        with self._lock:
            if self.end:
                raise MbuildError(*self.end.args)
            for request in requests:
                request.id = next(self._ids)
                self._requests[request.id] = request
            self._inbox.put(partial(self._add, tuple(requests)))
        return [request.id for request in requests]

    def cancel(self, ids: Iterable[int]) -> None:
        """Cancels requests, and ignores those that have already ended."""
        for request_id in ids:
            if request := self._requests.get(request_id):
                self._inbox.put(partial(self._remove, request))

    def pause(self, ids: Sequence[int]) -> None:
        """Takes requests out of the scheduler, as a preemption does, until `resume`."""
        self._inbox.put(partial(self._pause, ids))

    def resume(self, ids: Sequence[int]) -> None:
        self._inbox.put(partial(self._resume, ids))

    def abort(self, end: MbuildError) -> None:
        """Ends every open request now, from any thread, even if the current step never returns.

        A listener may still get one event from that step afterwards.
        """
        with self._lock:
            self.end = self.end or end
            requests = list(self._requests.values())
        self._stopping = True
        self._wake()
        for request in requests:
            request.listener(end)

    @property
    def open_requests(self) -> int:
        return len(self._requests)

    @property
    def paused_requests(self) -> int:
        return len(self._prompts) - len(self._scheduled)

    def close(self, timeout: float | None = None) -> None:
        """Stops the loop, and waits for its current step for at most `timeout` seconds."""
        self._stopping = True
        self._wake()
        # The garbage collector may close an abandoned engine from any thread, this one included.
        if threading.current_thread() is not self.thread:
            self.thread.join(timeout)

    def _main(self) -> None:
        end = MbuildError("the engine is closed")
        try:
            while not self._stopping:
                self._receive()
                if self._scheduled or self._in_flight:
                    self._step()
        except Exception as error:
            end = MbuildError(f"the engine has failed: {type(error).__name__}: {error}")
            end.__cause__ = error
            if self.end is None:  # an aborted step may well raise
                logger.error("%s", end, exc_info=not isinstance(error, MbuildError))
        self._shut_down(end)

    def _step(self) -> None:
        batch = self._plan()
        if batch is None:
            self._commit_in_flight()
            self._masks.poll(_MASK_POLL_SECONDS)
        elif self._runs_ahead:
            # The forward pass is queued behind the previous step, so the GPU never waits for the
            # host. Sampling comes after that step's commit, as masks and penalties need its tokens.
            self._forward(batch)
            self._commit_in_flight()
            self._score(batch)
            self._in_flight = batch
            if not self._sample(batch):
                self._commit_in_flight()  # the next plan cannot count on a late request's token
        else:
            self._masks.start(batch.matchers())
            self._forward(batch)
            self._score(batch)
            self._sample(batch)
            self._commit(batch)

    def _receive(self) -> None:
        """Empties the inbox, blocking while there is no work, and then advances image encoding."""
        while not self._stopping and not (self._has_work() and self._inbox.empty()):
            self.busy_since = None
            self._inbox.get()()
            self.stats = self._stats()
        self.busy_since = time.monotonic()
        if self._images and self._images.busy:
            self._encode_images(self._images)

    def _plan(self) -> Batch | None:
        """Returns the next step, or None if nothing can run before the next commit or request."""
        if self._late:
            self._resume_late_requests()
        if self._speculator:
            self._propose(self._speculator)
        batch = Batch(self._scheduler.plan(), self._scheduled)
        if self._unstarted:
            for request_id in self._unstarted.intersection(batch.request_ids):
                self._unstarted.remove(request_id)
                self._scheduled[request_id].leave_queue()
        return batch if batch.request_ids else None

    def _resume_late_requests(self) -> None:
        self._masks.poll(0)
        for request in [r for r in self._late.values() if r.matcher and r.matcher.is_ready]:
            del self._late[request.id]
            if request.id in self._scheduled:
                self._scheduler.set_paused(request.id, False)

    def _propose(self, speculator: Speculator) -> None:
        """Only running requests draft, so the length of the queue changes nothing."""
        states = []
        for request in map(self._scheduled.__getitem__, self._scheduler.running()):
            if request.draft_state is None:
                request.draft_state = speculator.add(self._draft_request(request))
            states.append(request.draft_state)
        for request_id, draft_tokens in speculator.propose(states).items():
            self._scheduler.propose(request_id, draft_tokens)

    def _draft_request(self, request: RequestState) -> DraftRequest:
        job = request.job
        return DraftRequest(
            id=request.id,
            text_prompt=job.text_prompt,
            prompt_length=len(job.prompt),
            output=request.tokens,
            max_tokens=job.max_tokens,
            temperature=job.params.temperature,
            cached_tokens=self._scheduler.cached_tokens(request.id),
            salt=job.salt,
        )

    def _forward(self, batch: Batch) -> None:
        images = self._images.embeddings(batch.step) if self._images else None
        self._executor.forward(batch.step, images)

    def _score(self, batch: Batch) -> None:
        if spans := batch.step.scored_spans:
            requests = (self._scheduled.get(request_id) for request_id, _, _ in spans)
            scores = {r.id: r.scores for r in requests if r and r.scores}
            score_prompts(batch.step, scores, self._executor)

    def _sample(self, batch: Batch) -> bool:
        """Starts sampling. Returns False if a request's mask was late, so that it gets no token."""
        late = []
        if matchers := batch.matchers():
            self._masks.start(matchers)
            self._masks.wait()
            late = batch.drop_late_requests()
        for request in late:
            self._late[request.id] = request
            self._scheduler.set_paused(request.id, True)
        self._executor.sample(batch.samplers(), batch.masks(), batch.logit_rows())
        return not late

    def _commit(self, batch: Batch) -> None:
        """Waits for the step's tokens, and gives them to the requests and the scheduler."""
        batch.record(self._executor.collect(), self._scheduler)
        # The token after a draft token is sampled only once that one is accepted. So samplers,
        # grammars and stop strings see only the tokens that are kept, and have nothing to undo.
        while batch.sampling:
            self._sample(batch)
            batch.record(self._executor.collect(), self._scheduler)
        self._scheduler.commit(batch.new_tokens())
        for request, event in batch.events:
            if is_last(event):
                self._remove(request)

        # Listeners are called last, so that a caller who has a result sees its pages as free.
        self.stats = self._stats()
        for request, event in batch.events:
            request.listener(event)

    def _commit_in_flight(self) -> None:
        batch, self._in_flight = self._in_flight, None
        if batch:
            self._commit(batch)

    def _add(self, requests: Iterable[RequestState]) -> None:
        for request in requests:
            if self._images and request.job.images:
                self._images.add(request.id, request.job)
            else:
                self._schedule(request, request.job.prompt)

    def _encode_images(self, images: ImageScheduler) -> None:
        for request_id, outcome in images.work(self._wake):
            request = self._requests[request_id]
            if isinstance(outcome, MbuildError):
                request.listener(outcome)
                self._remove(request)
            else:
                self._schedule(request, outcome)
        self.stats = self._stats()

    def _schedule(self, request: RequestState, prompt: list[int]) -> None:
        job = request.job
        request.sampler = self._executor.sampler(job.prompt, job.params)
        if job.params.prompt_logprobs is not None:
            request.scores = PromptScores(job, self._executor)
        self._prompts[request.id] = prompt
        self._unstarted.add(request.id)
        self._enqueue(request)

    def _enqueue(self, request: RequestState) -> None:
        """Gives the scheduler a new request, or a paused one with its output so far."""
        job, prompt = request.job, self._prompts[request.id]
        scored = request.scores.remaining if request.scores else (0, 0)
        max_length = len(prompt) + job.max_tokens
        self._scheduler.add(request.id, prompt + request.tokens, max_length, scored, job.salt)
        self._scheduled[request.id] = request

    def _pause(self, ids: Sequence[int]) -> None:
        self.busy_since = time.monotonic()  # the commit waits for the GPU
        self._commit_in_flight()
        for request_id in ids:
            if self._scheduled.pop(request_id, None):
                self._scheduler.remove(request_id)

    def _resume(self, ids: Sequence[int]) -> None:
        for request_id in ids:
            if request_id in self._prompts and request_id not in self._scheduled:
                self._enqueue(self._requests[request_id])

    def _remove(self, request: RequestState) -> None:
        if request.ended:
            return
        request.ended = True
        if self._images:
            self._images.remove(request.id)
        if self._speculator and request.draft_state:
            self._speculator.remove(request.draft_state)
        if request.matcher:
            self._masks.remove(request.matcher)
            self._late.pop(request.id, None)
        self._scheduler.remove(request.id)
        self._scheduled.pop(request.id, None)
        self._prompts.pop(request.id, None)
        self._unstarted.discard(request.id)
        del self._requests[request.id]

    def _shut_down(self, end: MbuildError) -> None:
        with self._lock:
            aborted, self.end = self.end is not None, self.end or end
        while self._requests:
            _, request = self._requests.popitem()
            if not aborted:
                request.listener(end)
        self._scheduled.clear()
        self._in_flight = None
        for part in (self._masks, self._grammars, self._images, self._speculator, self._executor):
            if part:
                part.close()

    def _has_work(self) -> bool:
        return bool(self._scheduled or self._in_flight or (self._images and self._images.busy))

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _stats(self) -> EngineStats:
        counts = self._scheduler.stats()
        if self._images:
            counts["waiting"] += self._images.waiting
            counts["encoded_images"] = self._images.encoded
        return EngineStats(**counts)
