"""The model class for Triton's Python backend, which is the only place where it can be imported.

The model.py of every written repository imports this module, so its name must not change.
"""

import asyncio
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import aclosing
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from mbuild_runtime.engine.options import describe_options
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.triton.inference import Inference
from mbuild_runtime.triton.readiness import Readiness
from mbuild_runtime.utils.cancellation import cancelled_by
from mbuild_runtime.utils.log import logger
from mbuild_runtime.utils.tasks import run_until
from mbuild_runtime.utils.units import parse_bytes

_FINAL = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_CANCEL_POLL_SECONDS = 0.1  # Triton has no callback for cancellation


class TritonPythonModel:
    """A decoupled model: `execute` returns at once, and all requests share one engine's batch."""

    def initialize(self, arguments: Mapping[str, str]) -> None:
        folder = Path(arguments["model_repository"], arguments["model_version"], "engine")
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._runner = Runner(folder, **_engine_options(parameters))
        self._runner.input_processor.warm_up()
        self._open: set[Future[None]] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mbuild-triton", daemon=True).start()
        self._readiness = Readiness(self._runner.loop, arguments["model_name"])

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            handling = self._handle(inputs, request.parameters(), request.get_response_sender())
            future = asyncio.run_coroutine_threadsafe(handling, self._loop)
            self._open.add(future)
            future.add_done_callback(self._open.discard)

    def is_ready(self) -> bool:
        return self._readiness.answer_triton()

    def finalize(self) -> None:
        self._readiness.close()
        self._runner.close()
        wait(list(self._open))
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _handle(self, inputs: Mapping[str, Any], parameters: str, sender: Any) -> None:
        try:
            responding = self._respond(inputs, parameters, sender)
            if await run_until(responding, stop=_wait_for_cancel(sender)):
                return
            message, code = "the request was cancelled", backend.TritonError.CANCELLED
        except InputError as error:
            message, code = str(error), backend.TritonError.INVALID_ARG
        except Exception as error:  # a request with no final response would hang its client
            if not isinstance(error, MbuildError):
                logger.exception("a request has failed")
            message, code = str(error), backend.TritonError.INTERNAL
        failure = backend.TritonError(message.encode(errors="replace").decode(), code)
        sender.send(backend.InferenceResponse(error=failure), flags=_FINAL)

    async def _prepare(self, inputs: Mapping[str, Any], parameters: str) -> Inference:
        cancelled = threading.Event()
        try:
            with cancelled_by(cancelled):  # the thread gets a copy of this context
                return await asyncio.to_thread(
                    Inference, inputs, json.loads(parameters), self._runner.input_processor
                )
        finally:
            cancelled.set()

    async def _respond(self, inputs: Mapping[str, Any], parameters: str, sender: Any) -> None:
        inference = await self._prepare(inputs, parameters)
        async with aclosing(self._runner.stream(inference.jobs)) as deltas:
            async for index, delta in deltas:
                if arrays := inference.add(index, delta):
                    tensors = [backend.Tensor(name, array) for name, array in arrays.items()]
                    response = backend.InferenceResponse(output_tensors=tensors)
                    sender.send(response, flags=_FINAL if inference.done else 0)


async def _wait_for_cancel(sender: Any) -> None:
    while not sender.is_cancelled():
        await asyncio.sleep(_CANCEL_POLL_SECONDS)


def _engine_options(parameters: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    """Parses config.pbtxt's parameters, which are all strings. Names in capitals are Triton's."""
    known = describe_options()
    options: dict[str, Any] = {}
    for name, parameter in parameters.items():
        text = parameter["string_value"].strip()
        if name not in known:
            if not name.isupper():
                raise MbuildError(
                    f"config.pbtxt has the unknown parameter {name!r}. "
                    f"The engine's options are {', '.join(known)}"
                )
        elif known[name].kind == "size":
            options[name] = parse_bytes(text)
        elif text.isdecimal():
            options[name] = int(text)
        else:
            options[name] = {"true": True, "false": False}.get(text.lower(), text)
    return options
