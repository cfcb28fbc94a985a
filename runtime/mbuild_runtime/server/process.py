"""Runs the server: it opens the socket, serves, and drains open requests at shutdown."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn

from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.server import connection
from mbuild_runtime.server.app import App, Settings, create_app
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
    server = _Server(config, app, drain)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    _tune_process()
    host, port = listener.getsockname()[:2]
    logger.info("engine %s", runner.describe())
    logger.info("serving at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if not runner.close(_SECONDS_TO_CLOSE) or not app.wait_for_threads(_SECONDS_TO_SEND_ERRORS):
        # Python would wait for that thread at exit, or free the memory that it is using.
        logger.warning("exiting while a step or a request's preparation is still running")
        logging.shutdown()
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
    def __init__(self, config: uvicorn.Config, app: App, drain: int) -> None:
        super().__init__(config)
        self._app, self._drain = app, drain
        self._signalled_at, self._has_logged_drain = 0.0, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain. A second Ctrl-C cuts it short."""
        if not self.should_exit:
            # SIGALRM kills the process, even if a thread never gives the GIL back.
            signal.alarm(min(self._drain + _SECONDS_TO_EXIT, 2**31 - 1))
            self._signalled_at, self._app.is_draining = time.monotonic(), True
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

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to stop listening. /health and /metrics stay up during the drain."""
        if not await super().on_tick(counter):
            return False
        if not self._has_logged_drain:
            self._has_logged_drain = True
            logger.info("draining %d requests", self._app.open_requests)
        return not (self._app.open_requests and self._has_time_to_drain())

    def _has_time_to_drain(self) -> bool:
        return time.monotonic() < self._signalled_at + self._drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(super().shutdown(sockets))
        # A finished reply may still be on its way to a slow reader.
        while not closing.done() and self._has_time_to_drain():
            await asyncio.wait([closing], timeout=_TICK_SECONDS)
        # uvicorn's own deadline would cancel the requests' tasks, and log a traceback for each.
        self._app.end_requests()
        await asyncio.wait([closing], timeout=_SECONDS_TO_SEND_ERRORS)
        for each in list(self.server_state.connections):
            each.transport.abort()
        await closing
