"""Gets the token masks of a batch from the grammar workers, without waiting for slow ones."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.grammar.matcher import GrammarMatcher
from mbuild_runtime.grammar.messages import SLOW_SECONDS, MaskRequest, Reply
from mbuild_runtime.grammar.pool import WorkerHandle, readable

_SECONDS_PER_MASK = 2e-4


@dataclass
class _Group:
    """The matchers that share one worker."""

    wanted: dict[int, GrammarMatcher] = field(default_factory=dict)
    """The matchers that need a mask, and whose tokens have not been sent yet."""
    sent: dict[int, GrammarMatcher] = field(default_factory=dict)
    size: int = 0
    slow: bool = False


class MaskFiller:
    """Sets each matcher's `mask` or `error`. Only the engine's thread uses it."""

    def __init__(self) -> None:
        self._workers: dict[GrammarMatcher, WorkerHandle] = {}
        self._groups: dict[WorkerHandle, _Group] = {}
        self._busy: set[WorkerHandle] = set()

    def start(self, matchers: Iterable[GrammarMatcher]) -> None:
        """Asks for the masks of the matchers that lack one."""
        workers = set()
        for matcher in matchers:
            if not matcher.is_ready and (worker := self._worker(matcher)):
                if matcher.id not in (group := self._groups[worker]).sent:
                    group.wanted[matcher.id] = matcher
                workers.add(worker)
        for worker in workers - self._busy:
            self._advance(worker)

    def wait(self) -> None:
        """Collects the masks that come within a few milliseconds."""
        masks = sum(len(self._groups[worker].sent) for worker in self._busy)
        deadline = time.monotonic() + SLOW_SECONDS + masks * _SECONDS_PER_MASK
        while quick := [worker for worker in self._busy if not self._groups[worker].slow]:
            replied = readable(quick, deadline - time.monotonic())
            for worker in replied:
                self._advance(worker)
            if not replied:
                for worker in quick:
                    self._groups[worker].slow = True
        self.poll(0)

    def poll(self, seconds: float) -> None:
        """Collects the masks that have come, after waiting at most `seconds` for the first."""
        if self._busy:
            readable(self._busy, seconds)
        for worker in list(self._busy):
            self._advance(worker)

    def remove(self, matcher: GrammarMatcher) -> None:
        if worker := self._workers.pop(matcher, None):
            group = self._groups[worker]
            group.wanted.pop(matcher.id, None)
            worker.ended.append(matcher.id)
            group.size -= 1
            if not group.size:
                del self._groups[worker]
                self._busy.discard(worker)
                worker.dead |= bool(group.sent)  # nobody will read the reply that it owes
            matcher.grammar.pool.release(worker)

    def close(self) -> None:
        for matcher in list(self._workers):
            self.remove(matcher)

    def _worker(self, matcher: GrammarMatcher) -> WorkerHandle | None:
        if matcher not in self._workers:
            try:
                worker = matcher.grammar.pool.acquire(matcher.grammar.request)
            except OSError as error:
                matcher.error = MbuildError(f"a grammar worker cannot be started: {error}")
                return None
            self._workers[matcher] = worker
            self._groups.setdefault(worker, _Group()).size += 1
        return self._workers[matcher]

    def _advance(self, worker: WorkerHandle) -> None:
        """Takes the worker's reply if it has one, and then sends it the next request."""
        group = self._groups[worker]
        self._busy.add(worker)
        loaded = worker.poll_loaded()
        if loaded is None or (group.sent and not readable([worker], 0)):
            return
        if group.sent:
            _deliver(worker.receive(), group)
        group.sent, group.wanted = group.wanted, {}
        if loaded.error:
            _deliver(loaded, group)
        if not group.sent:
            self._busy.remove(worker)
            return
        tokens = {matcher.id: matcher.new_tokens for matcher in group.sent.values()}
        worker.send(MaskRequest(tokens, worker.ended))
        worker.ended = []
        for matcher in group.sent.values():
            matcher.new_tokens = []


def _deliver(reply: Reply, group: _Group) -> None:
    matchers, group.sent, group.slow = group.sent.values(), {}, reply.slow
    masks = np.frombuffer(reply.masks, np.int32).reshape(len(matchers), -1) if reply.masks else None
    for row, matcher in enumerate(matchers):
        field = matcher.grammar.request.field
        if masks is None:
            matcher.error = InputError(reply.error, field=field)
        elif cause := reply.matcher_errors.get(matcher.id):
            matcher.error = InputError(f"{field} failed during the reply: {cause}", field=field)
        else:
            matcher.mask = masks[row]
