"""Takes a model whose engine has died out of service.

Triton asks a Python model's `is_ready` only in releases from 2026 on. Older ones keep reporting
such a model as ready, so a load balancer would keep sending it requests that can only fail.
"""

import os
import signal
import threading

import triton_python_backend_utils as backend

from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.utils.log import logger

_POLL_SECONDS = 0.25


def watch_engine(loop: StepLoop, model: str, version: str, closing: threading.Event) -> None:
    """Blocks until `closing` is set, or until the engine has died and is no longer ready."""
    server = os.getppid()
    while loop.end is None:
        if closing.wait(_POLL_SECONDS):
            return
    if closing.is_set() or not backend.is_model_ready(model, version):
        return
    try:
        logger.error(f"unloading the model {model}, because {loop.end}")
        backend.unload_model(model)
    except backend.TritonModelException:  # only --model-control-mode=explicit allows it
        logger.error(f"stopping tritonserver, because it cannot unload the dead model {model}")
        os.kill(server, signal.SIGTERM)
