"""A grammar worker's loop, which holds one grammar at a time within limits on time and memory."""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import numpy as np
from llguidance import LLExecutor, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from mbuild_runtime.errors import InputError
from mbuild_runtime.grammar import messages
from mbuild_runtime.grammar.messages import MaskRequest, Reply
from mbuild_runtime.grammar.request import GrammarRequest
from mbuild_runtime.grammar.worker.loaded_grammar import LoadedGrammar, ReplyMatcher, error_summary
from mbuild_runtime.utils import host

STACK_BYTES = 32 * 2**20
_MAX_PYTHON_DEPTH = 50_000
_LOW_PRIORITY = 10
_MAX_THREADS, _MIN_PARALLEL_MASKS, _MASKS_PER_DEADLINE = 8, 8, 32

T = TypeVar("T")


def anonymous_bytes(pid: int) -> int:
    """Returns a process's resident memory, without the files that it maps."""
    _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    return (int(resident) - int(shared)) * resource.getpagesize()


class Worker:
    def __init__(self, trie: LLTokenizer) -> None:
        self._trie = trie
        self._grammar: LoadedGrammar | None = None
        self._matchers: dict[int, ReplyMatcher] = {}
        self._slow = False
        self._executor: LLExecutor | None = None
        # On Linux, a nice value belongs to one thread.
        self._low_priority = ThreadPoolExecutor(1, initializer=os.nice, initargs=(_LOW_PRIORITY,))

    def serve(self, connection: Connection) -> None:
        inherited = anonymous_bytes(os.getpid())
        _limit_memory()
        while True:
            request = connection.recv()
            reply = (
                self._masks(request) if isinstance(request, MaskRequest) else self._load(request)
            )
            reply.worker_bytes = anonymous_bytes(os.getpid()) - inherited
            connection.send(reply)

    def _load(self, request: GrammarRequest) -> Reply:
        self._grammar, self._matchers, self._slow = None, {}, False
        try:
            self._grammar = self._run(lambda: LoadedGrammar(request, self._trie), slow=True)
        except InputError as error:
            return Reply(error=str(error))
        except (MemoryError, RecursionError):
            return Reply(error=f"{request.field} cannot be enforced: {messages.TOO_COMPLEX}")
        except (AttributeError, TypeError, ValueError) as error:  # `referencing` trusts its input
            return Reply(error=f"{request.field} is malformed: {error!s:.200}")
        return Reply(warnings=self._grammar.warnings)

    def _masks(self, request: MaskRequest) -> Reply:
        for matcher_id in request.ended:
            self._matchers.pop(matcher_id, None)
        items = list(request.tokens.items())
        masks = np.empty((len(items), -(-self._trie.vocab_size // 32)), np.int32)
        for start in range(0, len(items), _MASKS_PER_DEADLINE):
            part = slice(start, start + _MASKS_PER_DEADLINE)
            began = time.process_time()
            self._run(partial(self._fill, items[part], masks[part]), slow=self._slow)
            self._slow = time.process_time() - began > messages.SLOW_SECONDS + 1e-3 * len(
                items[part]
            )
        matchers = {i: self._matchers[i].matcher for i in request.tokens}
        errors = {i: error_summary(each) for i, each in matchers.items() if each.is_error()}
        return Reply(masks=masks.tobytes(), matcher_errors=errors, slow=self._slow)

    def _fill(self, items: list[tuple[int, list[int]]], masks: NDArray[np.int32]) -> None:
        assert self._grammar is not None
        rows = []
        for row, (matcher_id, tokens) in enumerate(items):
            if matcher_id not in self._matchers:
                self._matchers[matcher_id] = ReplyMatcher(self._grammar)
            self._matchers[matcher_id].consume(tokens)
            rows.append((self._matchers[matcher_id].matcher, row))
        if self._slow or len(rows) < _MIN_PARALLEL_MASKS:
            for matcher, row in rows:
                fill_next_token_bitmask(matcher, masks, row)
        else:
            self._executor = self._executor or LLExecutor(min(host.usable_threads(), _MAX_THREADS))
            fill_next_token_bitmask_par(self._executor, rows, masks)

    def _run(self, work: Callable[[], T], *, slow: bool) -> T:
        """Runs `work` under two timers. Their signals have no handler, so they end the process."""
        signal.setitimer(signal.ITIMER_PROF, messages.CPU_SECONDS)
        signal.alarm(messages.WALL_SECONDS)
        try:
            return self._low_priority.submit(work).result() if slow else work()
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.alarm(0)


def _limit_memory() -> None:
    data = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    for kind, wanted in [
        (resource.RLIMIT_DATA, data + messages.WORKER_BYTES),
        (resource.RLIMIT_STACK, STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ]:
        with suppress(ValueError):  # the host's own limit is lower
            resource.setrlimit(kind, (wanted, resource.getrlimit(kind)[1]))
    threading.stack_size(STACK_BYTES)
    sys.setrecursionlimit(_MAX_PYTHON_DEPTH)
    with suppress(OSError):  # if memory runs out, the kernel kills a worker and not the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
