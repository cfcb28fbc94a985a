"""Starts, shares, caches and stops the grammar workers."""

import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.grammar.messages import TOO_COMPLEX, MaskRequest, Reply
from mbuild_runtime.grammar.request import GrammarRequest

MAX_IDLE_WORKERS, MAX_IDLE_BYTES = 32, 128 * 2**20
_MAX_REUSED_BYTES = 16 * 2**20
_SECONDS_TO_EXIT = 0.5
# A forked process has none of its parent's threads, so the fork server must not start any.
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
_ENVIRONMENT["RUST_BACKTRACE"] = "0"  # or llguidance adds a backtrace to each error


class WorkerHandle:
    """The engine's end of one worker, which answers one message at a time."""

    def __init__(self, number: int, connection: Connection, request: GrammarRequest) -> None:
        self.number, self.connection, self.request = number, connection, request
        self.users = 0
        self.worker_bytes = 0
        self.loaded: Reply | None = None
        """The answer to `request`, once it has come."""
        self.ended: list[int] = []
        """The matchers that have ended since the last `MaskRequest`."""
        self.dead = False
        self._lock = threading.Lock()

    def send(self, message: GrammarRequest | MaskRequest) -> None:
        with suppress(ConnectionError):  # the worker has died, which `receive` reports
            self.connection.send(message)

    def receive(self) -> Reply:
        """Blocks until the reply has come. If the worker has died, the reply is an error."""
        try:
            reply: Reply = self.connection.recv()
        except (EOFError, OSError):
            self.dead = True
            return Reply(error=f"{self.request.field} cannot be enforced: {TOO_COMPLEX}")
        self.worker_bytes = reply.worker_bytes
        return reply

    def poll_loaded(self) -> Reply | None:
        """Returns `loaded` without waiting. Any number of threads may call this at once."""
        with self._lock:
            if self.loaded is None and readable([self], 0):
                self.loaded = self.receive()
            return self.loaded

    @property
    def has_failed(self) -> bool:
        return self.dead or bool(self.loaded and self.loaded.error)


def readable(workers: Iterable[WorkerHandle], seconds: float) -> list[WorkerHandle]:
    """Returns the workers that have replied or died, once one has or the time is up."""
    poller, by_descriptor = select.poll(), {w.connection.fileno(): w for w in workers}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(max(seconds, 0) * 1000)]


class WorkerPool:
    """Gives each grammar in use one worker. Any number of threads may use it at once."""

    def __init__(self, tokenizer: Path, vocabulary: int, end_tokens: list[int]) -> None:
        self._arguments = json.dumps([str(tokenizer.absolute()), vocabulary, end_tokens])
        self._lock = threading.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False
        self._numbers = itertools.count()
        self._in_use: dict[GrammarRequest, WorkerHandle] = {}
        self._idle: dict[GrammarRequest, WorkerHandle] = {}
        """The cache of compiled grammars, least recently used first."""

    def wait_until_started(self) -> None:
        with self._lock:
            control = self._control()
        if not control.recv(32, socket.MSG_PEEK):
            raise MbuildError("the grammar workers have failed to start: see the log")

    def acquire(self, request: GrammarRequest) -> WorkerHandle:
        """Returns a worker that has the grammar or is compiling it. The caller must release it."""
        with self._lock:
            worker = self._in_use.get(request) or self._take_idle(request)
            if worker is None or worker.has_failed:
                worker = self._worker_to_reuse() or self._fork(request)
                worker.request, worker.loaded = request, None
                worker.send(request)
            self._in_use[request] = worker
            worker.users += 1
            return worker

    def release(self, worker: WorkerHandle) -> None:
        """A worker that is still computing when its last user leaves is killed."""
        with self._lock:
            worker.users -= 1
            if worker.users:
                return
            if self._in_use.get(worker.request) is worker:
                del self._in_use[worker.request]
            if worker.has_failed or worker.loaded is None or self._closed:
                self._kill(worker)
                return
            self._idle[worker.request] = worker
            idle = self._idle.values()
            while (
                len(idle) > MAX_IDLE_WORKERS or sum(w.worker_bytes for w in idle) > MAX_IDLE_BYTES
            ):
                too_large = worker.worker_bytes > MAX_IDLE_BYTES and worker.request in self._idle
                self._kill(self._idle.pop(worker.request if too_large else next(iter(self._idle))))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._kill(self._idle.popitem()[1])
            self._stop_fork_server()

    def _take_idle(self, request: GrammarRequest) -> WorkerHandle | None:
        worker = self._idle.pop(request, None)
        if worker and readable([worker], 0):  # something has killed it
            self._kill(worker)
            return None
        return worker

    def _worker_to_reuse(self) -> WorkerHandle | None:
        """Takes the worker that the cache would drop next, which is faster than a fork."""
        if len(self._idle) == MAX_IDLE_WORKERS:
            oldest = next(iter(self._idle.values()))
            if oldest.worker_bytes <= _MAX_REUSED_BYTES:
                return self._take_idle(oldest.request)
        return None

    def _fork(self, request: GrammarRequest) -> WorkerHandle:
        number, control = next(self._numbers), self._control()
        own, theirs = socket.socketpair()
        with own, theirs:
            socket.send_fds(control, [b"%d" % number], [theirs.fileno()])
            return WorkerHandle(number, Connection(own.detach()), request)

    def _kill(self, worker: WorkerHandle) -> None:
        worker.connection.close()
        if self._fork_server:
            with suppress(ConnectionError):
                self._fork_server[1].send(b"%d" % worker.number)

    def _control(self) -> socket.socket:
        """Returns the fork server's socket. It starts the server, and again if that has died."""
        if self._closed:
            raise MbuildError("the engine is closed")
        if self._fork_server is None or self._fork_server[0].poll() is not None:
            self._stop_fork_server()
            own, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            module = "mbuild_runtime.grammar.worker.fork_server"
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, self._arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=os.environ | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C is for the engine, which drains first
                )
            self._fork_server = process, own
        return self._fork_server[1]

    def _stop_fork_server(self) -> None:
        if self._fork_server:
            (process, control), self._fork_server = self._fork_server, None
            control.close()
            try:
                process.wait(_SECONDS_TO_EXIT)
            except subprocess.TimeoutExpired:  # it is still building the token trie
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
