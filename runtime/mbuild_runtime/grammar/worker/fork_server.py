"""The process that builds the token trie once, and forks a grammar worker on each request.

Its stdin is a socket. Each message on it is a worker's number. With a file descriptor attached it
starts that worker, and without one it kills it. When the socket closes, every worker is killed.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from llguidance import LLTokenizer

from mbuild_runtime.grammar.messages import ALL_WORKERS_BYTES
from mbuild_runtime.grammar.worker.serve import Worker, anonymous_bytes
from mbuild_runtime.grammar.worker.vocabulary import token_trie
from mbuild_runtime.tokenizer.choose import open_tokenizer

_CHECK_SECONDS = 0.2


class ForkServer:
    def __init__(self, control: socket.socket, trie: LLTokenizer) -> None:
        self._control, self._trie = control, trie
        self._pids: dict[bytes, int] = {}
        """Workers are not reaped until they are killed here, so no pid can have been reused."""

    def serve(self) -> None:
        checked = 0.0
        try:
            while self._receive():
                if time.monotonic() > checked + _CHECK_SECONDS:
                    self._limit_total_memory()
                    checked = time.monotonic()
        finally:
            for number in list(self._pids):
                self._kill(number)

    def _receive(self) -> bool:
        """Handles one message, if any comes in time. Returns False once the socket has closed."""
        if not select.select([self._control], [], [], _CHECK_SECONDS if self._pids else None)[0]:
            return True
        number, descriptors, _, _ = socket.recv_fds(self._control, 32, 1)
        if descriptors:
            self._start(number, descriptors[0])
        else:
            self._kill(number)
        return bool(number)

    def _start(self, number: bytes, descriptor: int) -> None:
        if pid := os.fork():
            self._pids[number] = pid
            os.close(descriptor)
            return
        try:
            self._control.close()
            # Rust prints a backtrace when it runs out of stack or memory.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
            Worker(self._trie).serve(Connection(descriptor))
        finally:
            os._exit(0)

    def _kill(self, number: bytes) -> None:
        if pid := self._pids.pop(number, None):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _limit_total_memory(self) -> None:
        """Kills the largest workers until the rest fit their shared budget."""
        inherited = anonymous_bytes(os.getpid())
        sizes = {n: max(anonymous_bytes(pid) - inherited, 0) for n, pid in self._pids.items()}
        while sum(sizes.values()) > ALL_WORKERS_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            self._kill(largest)
            del sizes[largest]


def main() -> None:
    folder, size, end_tokens = json.loads(sys.argv[1])
    tokenizer = open_tokenizer(Path(folder))
    assert tokenizer is not None
    trie = token_trie(tokenizer, size, end_tokens)
    tokenizer.encode_literal("a")  # loads the encoder, which the workers then share
    gc.freeze()  # a collection in a worker would copy every page that it walks
    control = socket.socket(fileno=sys.stdin.fileno())
    with suppress(ConnectionError):  # the engine has closed already
        control.send(b"ready")
        ForkServer(control, trie).serve()
    os._exit(0)  # freeing the tokenizer would only delay the engine's close


if __name__ == "__main__":
    main()
