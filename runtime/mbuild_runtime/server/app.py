"""The routes, and the guards that a request passes before it reaches the engine."""

import asyncio
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import ContextError, InputError, require_object
from mbuild_runtime.openai.request_fields import RequestFields, parse_json
from mbuild_runtime.openai.wire import Json
from mbuild_runtime.server.answer import CompletionResponse
from mbuild_runtime.server.completions import ChatCompletion, Completion, TextCompletion
from mbuild_runtime.server.metrics import Metrics
from mbuild_runtime.server.refusal import ApiError, json_response

MAX_BODY_BYTES = 32 * 2**20


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str | None
    """With none, the model is listed under its folder's name, and answers to any."""
    api_key: str | None
    max_queue: int


def create_app(runner: Runner, settings: Settings) -> FastAPI:
    routes, app = _Routes(runner, settings), FastAPI(openapi_url=None)
    # Plain routes: the bodies are read here, under a limit, and not by FastAPI.
    app.add_route("/v1/chat/completions", routes.chat, ["POST"])
    app.add_route("/v1/completions", routes.text, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.refuse)
    return app


class _Routes:
    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner, self._settings = runner, settings
        self._name = settings.model_name or runner.folder.path.resolve().name
        self._metrics = Metrics(runner.loop)
        self._started = int(time.time())
        self._capacity = runner.max_num_seqs + settings.max_queue
        self._preparing = 0
        # A thread each, so that a slow image host keeps no other request waiting.
        self._threads = ThreadPoolExecutor(self._capacity, "mbuild-requests")

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatCompletion)

    async def text(self, request: Request) -> Response:
        return await self._complete(request, TextCompletion)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        self._check_model(request.path_params["name"])
        return json_response(self._card())

    async def health(self, request: Request) -> Response:
        self._check_engine()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{error.detail}: {request.method} {request.url.path}"
            )
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "the body was cut off")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "the server has met a fault, which is in its log")
        self._metrics.refused.labels(error.status).inc()
        return error.response()

    async def _complete(self, request: Request, kind: type[Completion]) -> Response:
        arrival = time.monotonic()
        self._check_key(request)
        body = await _body(request)
        self._check_room(1)
        self._preparing += 1
        try:
            client = request.headers.get("user-agent", "")
            completion = await asyncio.wrap_future(
                self._threads.submit(self._prepare, kind, body, client)
            )
        finally:
            self._preparing -= 1
        self._check_room(len(completion.jobs))
        watch = self._metrics.watcher(completion.jobs, arrival)
        return CompletionResponse(completion, self._runner.stream(completion.jobs, watch))

    def _prepare(self, kind: type[Completion], body: bytes, client: str) -> Completion:
        fields = RequestFields({})
        try:
            fields = RequestFields(require_object("the body", parse_json("the body", body)))
            self._check_model(fields.take("model", self._name))
            return kind(fields, self._runner.input_processor, self._name, client)
        except InputError as error:
            field, message = fields.at_fault(error)
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            raise ApiError(400, message, field=field, code=code) from None

    def _card(self) -> Json:
        card = {"id": self._name, "object": "model", "created": self._started, "owned_by": "mbuild"}
        return card | {"max_model_len": self._runner.input_processor.admission.context}

    def _check_key(self, request: Request) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_model(self, name: object) -> None:
        if self._settings.model_name not in (None, name):
            message = f"model {name!r:.200} is not served here: {self._name!r} is"
            raise ApiError(404, message, field="model", code="model_not_found")

    def _check_engine(self) -> None:
        if self._runner.loop.end:
            raise ApiError(503, str(self._runner.loop.end))

    def _check_room(self, choices: int) -> None:
        self._check_engine()
        if choices > self._capacity:
            message = f"n and the prompts make {choices} choices, and the limit is {self._capacity}"
            raise ApiError(400, message, field="n")
        if self._runner.loop.open_requests + self._preparing + choices > self._capacity:
            message = f"the queue of {self._settings.max_queue} requests is full: try again"
            raise ApiError(429, message, code="queue_full")


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
