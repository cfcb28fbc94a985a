"""Runs the server: it opens the socket, serves, and drains open requests at shutdown."""

import asyncio
import ctypes
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn

from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.server import connection
from mbuild_runtime.server.app import Settings, create_app
from mbuild_runtime.utils.log import logger

_SECONDS_TO_SEND_ERRORS = 3
_SECONDS_TO_CLOSE = 6
_SECONDS_TO_EXIT = 20
_TICK_SECONDS = 0.1  # uvicorn's
_GIL_SWITCH_SECONDS = 0.001
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _MALLOC_THRESHOLD_BYTES = -1, -3, 2**23


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise MbuildError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def serve(runner: Runner, listener: socket.socket, settings: Settings, drain: int) -> None:
    """Serves until SIGTERM or SIGINT, and then gives open requests `drain` seconds to finish."""
    app = create_app(runner, settings)
    config = uvicorn.Config(
        app,
        http=connection.Connection,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=connection.KEEP_ALIVE_SECONDS,
    )
    server = _Server(config, runner, drain, app.state.end_requests)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    _tune_process()
    host, port = listener.getsockname()[:2]
    logger.info("serving at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if not runner.close(_SECONDS_TO_CLOSE) or not app.state.wait_for_threads(
        _SECONDS_TO_SEND_ERRORS
    ):
        # Python would wait for that thread at exit, or free the memory that it is using.
        logger.warning("exiting while a step or a request's preparation is still running")
        os._exit(0)


def _tune_process() -> None:
    gc.freeze()  # a full collection would walk the tokenizer, and stall every stream
    # The engine takes the GIL back several times a step, and by default waits 5 ms each time
    # that a thread is preparing a request.
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    # Once it has freed a large body or image, glibc would keep up to 64 MiB for each thread.
    for threshold in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(threshold, _MALLOC_THRESHOLD_BYTES)


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, runner: Runner, drain: int, end_requests: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._runner, self._drain, self._end_requests = runner, drain, end_requests

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain. A second Ctrl-C cuts it short."""
        if not self.should_exit:
            # SIGALRM kills the process, even if a thread never gives the GIL back.
            signal.alarm(min(self._drain + _SECONDS_TO_EXIT, 2**31 - 1))
        elif sig == signal.SIGINT:
            self._drain = 0
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._watching = asyncio.create_task(self._watch_connections())

    async def _watch_connections(self) -> None:
        while True:
            await asyncio.sleep(1)
            for each in list(self.server_state.connections):
                assert isinstance(each, connection.Connection)
                each.count_second()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("draining %d requests", self._runner.loop.open_requests)
        closing = asyncio.create_task(super().shutdown(sockets))
        now = asyncio.get_running_loop().time
        start = now()
        while not closing.done() and now() < start + self._drain:
            await asyncio.wait([closing], timeout=_TICK_SECONDS)
        # uvicorn's own deadline would cancel the requests' tasks, and log a traceback for each.
        self._end_requests()
        await asyncio.wait([closing], timeout=_SECONDS_TO_SEND_ERRORS)
        for each in list(self.server_state.connections):
            each.transport.abort()
        await closing
