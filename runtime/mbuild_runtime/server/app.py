"""The server's routes, and the checks that a request passes before it reaches the engine."""

import asyncio
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from mbuild_runtime.engine.request_state import Event
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.engine.stream import delta_bytes
from mbuild_runtime.errors import MbuildError, brief_repr
from mbuild_runtime.openai.model_card import model_card
from mbuild_runtime.protocol.results import Delta
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.body import parse_in_turn, read_body
from mbuild_runtime.server.cors import allow_origins
from mbuild_runtime.server.dialect import (
    Dialect,
    Json,
    ResponseBuilder,
    error_response,
    json_response,
)
from mbuild_runtime.server.endpoint import Endpoint
from mbuild_runtime.server.failures import ShutdownError, status_of
from mbuild_runtime.server.fetch import downloads_charged_to
from mbuild_runtime.server.generation_response import (
    GenerationResponse,
    wait_for_disconnect,
)
from mbuild_runtime.server.memory_budget import Claim, MemoryBudget, prompt_bytes, result_bytes
from mbuild_runtime.server.messages.dialect import MESSAGES
from mbuild_runtime.server.messages.models import model_info, model_page
from mbuild_runtime.server.metrics import Metrics
from mbuild_runtime.server.openai_dialect import CHAT_COMPLETIONS
from mbuild_runtime.server.request_log import RequestRecord, record_of, run_logged
from mbuild_runtime.server.request_queue import RequestQueue
from mbuild_runtime.server.routes import DIALECTS
from mbuild_runtime.utils.cancellation import cancelled_by
from mbuild_runtime.utils.version import installed_version

_SECONDS_TO_DISCARD_BODY = 2


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str | None
    """If this is None, the model is listed under its folder's name, and any name is accepted."""
    api_key: str | None
    max_queue: int
    max_buffer_bytes: int = 2**30
    allowed_origins: Sequence[str] = ()


def create_app(runner: Runner, settings: Settings) -> "App":
    return App(runner, settings)


class App:
    """The ASGI application. It also lets the server drain its requests, and end them."""

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self._runner, self._settings = runner, settings
        self._name = settings.model_name or runner.folder.path.resolve().name
        self._started, self._version = int(time.time()), installed_version()
        self._queue = RequestQueue(runner.loop, runner.max_num_seqs, settings.max_queue)
        self._request_memory = MemoryBudget("requests", settings.max_buffer_bytes)
        self._reply_memory = MemoryBudget("replies", settings.max_buffer_bytes)
        self._metrics = Metrics(
            self._name, runner.loop, self._queue, self._request_memory, self._reply_memory
        )
        self.is_draining = False
        """Whether the server refuses new work, and waits for its open requests before it exits."""
        self.open_requests = 0
        self._stopping = asyncio.Event()
        # Each request has its own thread, so that a slow image host delays no other request.
        self._threads = ThreadPoolExecutor(self._queue.capacity, "mbuild-requests")
        self._router = Router(list(self._routes()))
        self._dispatch_with_cors = allow_origins(self._dispatch, settings.allowed_origins)

    def _routes(self) -> Iterator[Route]:
        for path, dialect in DIALECTS.items():
            yield Route(path, Endpoint(partial(self.generate, dialect)), methods=["POST"])
        for path, handle in (
            ("/v1/models", self.models),
            ("/v1/models/{name:path}", self.model),
            ("/health", self.health),
            ("/version", self.version),
            ("/metrics", self.metrics),
        ):
            yield Route(path, Endpoint(handle), methods=["GET"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await run_logged(self._dispatch_with_cors, scope, receive, send)
        else:
            await self._router(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # the router then raises its 404s and 405s, and does not send them
        try:
            await self._router(scope, receive, send)
            return
        except Exception as error:
            response = self._error_response(scope, error)
        if record_of(scope).status is None:  # otherwise uvicorn closes the connection
            await response(scope, receive, send)

    async def generate(self, dialect: Dialect, request: Request) -> Response:
        self._check_key(request)
        if self.is_draining:
            return await self._refuse_while_draining(request)
        self._check_engine()
        record = record_of(request.scope)
        with ExitStack() as resources:
            resources.enter_context(self._counted_as_open())
            claim = resources.enter_context(closing(Claim(self._request_memory)))
            resources.callback(self._queue.release, claim)
            builder = await self._prepare(dialect, request, await read_body(request, claim), claim)
            self._check_engine()
            claim.add(prompt_bytes(builder.jobs))
            reply_claim = resources.enter_context(closing(Claim(self._reply_memory)))
            count = self._metrics.observer(builder.jobs, record)

            def observe(index: int, event: Event) -> None:
                count(index, event)
                if isinstance(event, Delta):
                    reply_claim.add(delta_bytes(event) + result_bytes(event))

            deltas = self._runner.stream(builder.jobs, observe, partial(self._queue.release, claim))
            deltas = _recording_errors(deltas, builder, record)
            return GenerationResponse(dialect, builder, deltas, reply_claim, resources.pop_all())

    @contextmanager
    def _counted_as_open(self) -> Iterator[None]:
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    async def _refuse_while_draining(self, request: Request) -> Response:
        """Also closes the connection, so that the client's retry can reach another server."""
        # Closing a socket with an unread body resets it, and the client may then lose the reply.
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_DISCARD_BODY):
                async for _ in request.stream():
                    pass
        response = self._error_response(request.scope, ShutdownError())
        response.headers["connection"] = "close"
        return response

    def end_requests(self) -> None:
        """Ends every request that is running or being prepared, with an error."""
        self._stopping.set()
        self._runner.loop.abort(ShutdownError())

    def wait_for_threads(self, seconds: float) -> bool:
        """Returns whether every preparation has stopped within this time."""
        joining = threading.Thread(target=self._threads.shutdown, daemon=True)
        joining.start()
        joining.join(seconds)
        return not joining.is_alive()

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        if _is_from_anthropic_client(request.scope):
            return json_response(model_page(self._anthropic_model_info()))
        return json_response({"object": "list", "data": [self._model_card()]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        self._check_model(request.path_params["name"])
        if _is_from_anthropic_client(request.scope):
            return json_response(self._anthropic_model_info())
        return json_response(self._model_card())

    async def health(self, request: Request) -> Response:
        if self.is_draining:
            raise ShutdownError
        self._check_engine()
        return json_response({"status": "ok"})

    async def version(self, request: Request) -> Response:
        return json_response({"version": self._version})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _error_response(self, scope: Scope, error: Exception) -> Response:
        """Also counts the error, and records it for the log."""
        record, path = record_of(scope), scope["path"]
        if isinstance(error, ApiError):
            failure = error
        elif isinstance(error, HTTPException):
            failure = ApiError(error.status_code, f"{error.detail}: {scope['method']} {path}")
        elif isinstance(error, ClientDisconnect):
            failure = ApiError(400, "the client disconnected before its request ran")
        elif isinstance(error, MbuildError):
            failure = status_of(error)
        else:
            record.log_crash(error)
            failure = ApiError(500, "Internal server error: see the server's log")
        # Its frames hold the body, in a cycle that would wait for the garbage collector.
        error.__traceback__ = error.__context__ = None
        if isinstance(error, ClientDisconnect):
            record.disconnect()
        else:
            record.fail(failure)
        if path != "/health":
            self._metrics.refused[str(failure.status)] += 1
        default = MESSAGES if _is_from_anthropic_client(scope) else CHAT_COMPLETIONS
        return error_response(DIALECTS.get(path, default), failure)

    async def _prepare(
        self, dialect: Dialect, request: Request, body: bytes, claim: Claim
    ) -> ResponseBuilder:
        """Turns the body into jobs on a worker thread, which stops if the client hangs up."""
        cancelled, user_agent = threading.Event(), request.headers.get("user-agent", "")
        processor, reserve = self._runner.input_processor, partial(self._queue.reserve, claim)

        def prepare() -> ResponseBuilder:
            with cancelled_by(cancelled), downloads_charged_to(claim):
                content = parse_in_turn(body, processor.admission.context)
                if (model := content.pop("model", None)) is not None:
                    self._check_model(model)
                return dialect.prepare(content, processor, self._name, user_agent, reserve)

        reserve(1)
        work = asyncio.wrap_future(self._threads.submit(prepare))
        hang_up = asyncio.create_task(wait_for_disconnect(request.receive))
        hang_up.add_done_callback(lambda _: cancelled.set())
        stopping: asyncio.Future[Any] = asyncio.create_task(self._stopping.wait())
        try:
            # A request keeps its place in the queue until its thread is free, hung up or not.
            await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                self._check_engine()
            builder = work.result()
            if hang_up.done():
                raise ClientDisconnect
            return builder
        finally:
            for waiting in (work, hang_up, stopping):
                waiting.cancel()

    def _model_card(self) -> Json:
        return model_card(self._name, self._started, self._runner.input_processor)

    def _anthropic_model_info(self) -> Json:
        return model_info(self._name, self._started, self._runner.input_processor.admission.context)

    def _check_key(self, request: Request) -> None:
        if (key := self._settings.api_key) is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both headers, with a key for another service in one.
        given = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if not any(
            secrets.compare_digest(k.strip().encode("latin-1"), key.encode()) for k in given
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_model(self, name: object) -> None:
        if self._settings.model_name not in (None, name):
            message = f"model {brief_repr(name)} was not found: this server serves {self._name!r}"
            raise ApiError(404, message, field="model", code="model_not_found")

    def _check_engine(self) -> None:
        if self._runner.loop.end:
            raise ApiError(503, str(self._runner.loop.end))


def _is_from_anthropic_client(scope: Scope) -> bool:
    """Both vendors have /v1/models, and give the same field of a model different values."""
    return any(name == b"anthropic-version" for name, _ in scope["headers"])


async def _recording_errors(
    deltas: AsyncGenerator[tuple[int, Delta], None], builder: ResponseBuilder, record: RequestRecord
) -> AsyncGenerator[tuple[int, Delta], None]:
    try:
        async with aclosing(deltas):
            async for indexed_delta in deltas:
                yield indexed_delta
    except MbuildError as error:
        record.fail(status_of(error, builder.spelling))
        raise
