"""Takes a model whose engine has died out of service.

Triton asks a Python model's `is_ready` only in releases from 2026 on. Older ones keep reporting
such a model as ready, so a load balancer would keep sending it requests that can only fail.
"""

import os
import re
import signal
import threading
from pathlib import Path

import triton_python_backend_utils as backend

from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.utils.log import logger

_POLL_SECONDS = 0.25


class Readiness:
    """Watches an engine on a thread of its own, until `close`."""

    def __init__(self, loop: StepLoop, model: str) -> None:
        self._loop, self._model, self._server = loop, model, os.getppid()
        self._closing = threading.Event()
        self._triton_asks = False
        threading.Thread(target=self._watch, name="mbuild-readiness", daemon=True).start()

    def answer_triton(self) -> bool:
        self._triton_asks = True
        return self._loop.end is None

    def close(self) -> None:
        self._closing.set()

    def _watch(self) -> None:
        while self._loop.end is None and not self._closing.wait(_POLL_SECONDS):
            pass
        # The wait lets the open requests send their errors first.
        if self._closing.wait(_POLL_SECONDS) or self._triton_asks:
            return
        logger.error(f"the model {self._model} is going out of service: {self._loop.end}")
        if self._can_unload():
            backend.unload_model(self._model)
        else:
            logger.error(f"stopping tritonserver, because it cannot unload {self._model}")
            os.kill(self._server, signal.SIGTERM)

    def _can_unload(self) -> bool:
        """Reads the server's flags, because in 2.51 an `unload_model` that is refused can hang."""
        command = Path(f"/proc/{self._server}/cmdline").read_bytes().lower()
        return re.search(rb"--model-control-mode[=\0]explicit", command) is not None
