"""The server's routes, and the checks that a request passes before it reaches the engine."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import InputError, require_object
from mbuild_runtime.openai.request_body import parse_json
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.dialect import (
    Dialect,
    Json,
    ResponseBuilder,
    error_response,
    json_response,
)
from mbuild_runtime.server.generation_response import GenerationResponse
from mbuild_runtime.server.metrics import Metrics
from mbuild_runtime.server.openai_dialect import CHAT_COMPLETIONS, TEXT_COMPLETIONS

MAX_BODY_BYTES = 32 * 2**20

DIALECTS: Mapping[str, Dialect] = {
    "/v1/chat/completions": CHAT_COMPLETIONS,
    "/v1/completions": TEXT_COMPLETIONS,
}
"""The routes that generate text. Every other route reports its errors in OpenAI's dialect."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str | None
    """If this is None, the model is listed under its folder's name, and any name is accepted."""
    api_key: str | None
    max_queue: int


def create_app(runner: Runner, settings: Settings) -> Starlette:
    routes, app = _Routes(runner, settings), Starlette()
    for path, dialect in DIALECTS.items():
        app.add_route(path, partial(routes.generate, dialect), ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.handle_error)
    return app


class _Routes:
    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner, self._settings = runner, settings
        self._name = settings.model_name or runner.folder.path.resolve().name
        self._metrics = Metrics(runner.loop)
        self._started = int(time.time())
        self._capacity = runner.max_num_seqs + settings.max_queue
        self._preparing = 0
        # Each request has its own thread, so that a slow image host delays no other request.
        self._threads = ThreadPoolExecutor(self._capacity, "mbuild-requests")

    async def generate(self, dialect: Dialect, request: Request) -> Response:
        arrival = time.monotonic()
        self._check_key(request)
        body = await _read_body(request)
        self._check_capacity(1)
        self._preparing += 1
        try:
            user_agent = request.headers.get("user-agent", "")
            builder = await asyncio.wrap_future(
                self._threads.submit(self._prepare, dialect, body, user_agent)
            )
        finally:
            self._preparing -= 1
        self._check_capacity(len(builder.jobs))
        observer = self._metrics.observer(builder.jobs, arrival)
        return GenerationResponse(dialect, builder, self._runner.stream(builder.jobs, observer))

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        self._check_model(request.path_params["name"])
        return json_response(self._model_card())

    async def health(self, request: Request) -> Response:
        self._check_engine()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def handle_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{error.detail}: {request.method} {request.url.path}"
            )
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "the client disconnected before it had sent the whole body")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "Internal server error: see the server's log")
        self._metrics.refused.labels(error.status).inc()
        return error_response(DIALECTS.get(request.url.path, CHAT_COMPLETIONS), error)

    def _prepare(self, dialect: Dialect, body: bytes, user_agent: str) -> ResponseBuilder:
        try:
            content = dict(require_object("the body", parse_json("the body", body)))
        except InputError as error:
            raise ApiError.bad_request(error) from None
        model = content.pop("model", None)
        if model is not None:
            self._check_model(model)
        return dialect.prepare(content, self._runner.input_processor, self._name, user_agent)

    def _model_card(self) -> Json:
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
            message = f"model {name!r:.200} was not found: this server serves {self._name!r}"
            raise ApiError(404, message, field="model", code="model_not_found")

    def _check_engine(self) -> None:
        if self._runner.loop.end:
            raise ApiError(503, str(self._runner.loop.end))

    def _check_capacity(self, choices: int) -> None:
        self._check_engine()
        if choices > self._capacity:
            message = f"n and the prompts make {choices} choices, and the limit is {self._capacity}"
            raise ApiError(400, message, field="n")
        if self._runner.loop.open_requests + self._preparing + choices > self._capacity:
            message = f"the queue of {self._settings.max_queue} requests is full: try again later"
            raise ApiError(429, message, code="queue_full")


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
