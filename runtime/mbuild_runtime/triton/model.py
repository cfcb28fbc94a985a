"""Only Triton's Python backend can import this. Every repository's model.py does, so it stays."""

import asyncio
import inspect
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import aclosing
from pathlib import Path
from typing import Any

import triton_python_backend_utils as backend

from mbuild_runtime.engine.runner import Runner, until
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.triton.tensors import Inference
from mbuild_runtime.utils.log import logger
from mbuild_runtime.utils.units import parse_bytes

_FINAL = backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_CANCEL_POLL_SECONDS = 0.1  # Triton has no callback for it


class TritonPythonModel:
    """Decoupled: `execute` returns at once, and all requests share one engine's batch."""

    def initialize(self, arguments: Mapping[str, str]) -> None:
        folder = Path(arguments["model_repository"], arguments["model_version"], "engine")
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._runner = Runner(folder, **_engine_options(parameters))
        self._runner.input_processor.warm_up()
        self._open: set[Future[None]] = set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mbuild-triton", daemon=True).start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            answer = self._answer(inputs, request.parameters(), request.get_response_sender())
            future = asyncio.run_coroutine_threadsafe(answer, self._loop)
            self._open.add(future)
            future.add_done_callback(self._open.discard)

    def is_ready(self) -> bool:
        return self._runner.loop.end is None

    def finalize(self) -> None:
        self._runner.loop.close()
        wait(list(self._open))
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _answer(self, inputs: Mapping[str, Any], parameters: str, sender: Any) -> None:
        try:
            inference = await asyncio.to_thread(
                Inference, inputs, json.loads(parameters), self._runner.input_processor
            )
            if await until(_cancelled(sender), self._respond(inference, sender)):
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

    async def _respond(self, inference: Inference, sender: Any) -> None:
        async with aclosing(self._runner.stream(inference.jobs)) as deltas:
            async for index, delta in deltas:
                if arrays := inference.add(index, delta):
                    tensors = [backend.Tensor(name, array) for name, array in arrays.items()]
                    response = backend.InferenceResponse(output_tensors=tensors)
                    sender.send(response, flags=_FINAL if inference.done else 0)


async def _cancelled(sender: Any) -> None:
    while not sender.is_cancelled():
        await asyncio.sleep(_CANCEL_POLL_SECONDS)


def _engine_options(parameters: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    """From config.pbtxt, where every value is a string. Names in capitals are Triton's own."""
    known = [
        name for name, p in inspect.signature(Runner).parameters.items() if p.kind == p.KEYWORD_ONLY
    ]
    options: dict[str, Any] = {}
    for name, parameter in parameters.items():
        text = parameter["string_value"].strip()
        if name in known and name.endswith("_bytes"):
            options[name] = parse_bytes(text)
        elif name in known:
            flags = {"true": True, "false": False}
            options[name] = int(text) if text.isdecimal() else flags.get(text.lower(), text)
        elif not name.isupper():
            raise MbuildError(f"config.pbtxt's parameter {name!r} is none of {', '.join(known)}")
    return options
