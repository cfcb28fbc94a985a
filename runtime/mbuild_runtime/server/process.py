"""Runs the server: it opens the socket, serves, and drains open requests at shutdown."""

import asyncio
import gc
import signal
import socket

import uvicorn

from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.server.app import Settings, create_app
from mbuild_runtime.utils.log import logger

_SECONDS_TO_SEND_ERRORS = 3
_KEEP_ALIVE_SECONDS = 120  # longer than a load balancer's, which then never reuses a closed socket


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise MbuildError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def serve(runner: Runner, listener: socket.socket, settings: Settings, drain: float) -> None:
    """Serves until SIGTERM or SIGINT, and then gives open requests `drain` seconds to finish."""
    config = uvicorn.Config(
        create_app(runner, settings),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=int(drain) + _SECONDS_TO_SEND_ERRORS,
    )
    server = _Server(config, runner, drain)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # uvicorn raises the signal again after draining
    gc.freeze()  # a full collection would walk the tokenizer, and stall every stream
    host, port = listener.getsockname()[:2]
    logger.info("serving at http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, runner: Runner, drain: float) -> None:
        super().__init__(config)
        self._runner, self._drain = runner, drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("draining %d requests", self._runner.loop.open_requests)
        # Closing the engine sends each open request an error. uvicorn would only disconnect it.
        asyncio.get_running_loop().call_later(self._drain, self._runner.loop.close)
        await super().shutdown(sockets)
