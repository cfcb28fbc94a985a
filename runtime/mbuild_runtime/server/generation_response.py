"""The HTTP response that runs a request's jobs, and cancels them if the client disconnects."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.dialect import (
    Dialect,
    Json,
    ResponseBuilder,
    error_response,
    json_response,
)
from mbuild_runtime.utils.tasks import run_until

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """Sends `deltas` in a dialect. A slow client never blocks the engine: its deltas queue up."""

    def __init__(
        self,
        dialect: Dialect,
        builder: ResponseBuilder,
        deltas: AsyncGenerator[tuple[int, Delta], None],
    ) -> None:
        super().__init__()
        self._dialect, self._builder, self._deltas = dialect, builder, deltas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._builder.stream:
            sending = self._send_stream(send)
        else:
            sending = self._send_whole(scope, receive, send)
        await run_until(sending, stop=_wait_for_disconnect(receive))

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(self._builder.response(await self._run_jobs(None)))
        except MbuildError as error:
            response = error_response(self._dialect, ApiError(500, str(error)))
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            events = self._builder.final_events(await self._run_jobs(send))
        except MbuildError as error:
            events = [self._dialect.error_body(ApiError(500, str(error)))]
        body = self._frame(events) + self._dialect.end_of_stream
        await send({"type": "http.response.body", "body": body})

    async def _run_jobs(self, send: Send | None) -> list[Result]:
        """Returns the jobs' results. With `send`, it also streams each delta's events."""
        results = {}
        async with aclosing(self._deltas):
            async for index, delta in self._deltas:
                if delta.result:
                    results[index] = delta.result
                if send and (body := self._frame(self._builder.events(index, delta))):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        return [results[index] for index in sorted(results)]

    def _frame(self, events: list[Json]) -> bytes:
        return b"".join(map(self._dialect.frame, events))


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
