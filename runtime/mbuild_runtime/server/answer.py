"""Runs a completion and sends it, for as long as its client is there."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mbuild_runtime.engine.runner import until
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.openai.wire import Json
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.server.completions import Completion
from mbuild_runtime.server.refusal import ApiError, json_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# ASCII, since some clients split lines at U+2028 and its like.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class CompletionResponse(Response):
    """The engine never waits for the client: what it has not read waits in `deltas`."""

    def __init__(self, completion: Completion, deltas: AsyncGenerator[tuple[int, Delta], None]):
        super().__init__()
        self._completion, self._deltas = completion, deltas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._stream(send) if self._completion.stream else self._whole(scope, receive, send)
        await until(_hung_up(receive), reply)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(self._completion.whole(await self._results(None)))
        except MbuildError as error:
            response = ApiError(500, str(error)).response()
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            last = self._completion.last_chunk(await self._results(send))
        except MbuildError as error:
            last = ApiError(500, str(error)).body
        ending = (_event(last) if last else b"") + b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": ending})

    async def _results(self, send: Send | None) -> list[Result]:
        results = {}
        async with aclosing(self._deltas):
            async for index, delta in self._deltas:
                if delta.result:
                    results[index] = delta.result
                if send and (chunk := self._completion.chunk(index, delta)):
                    body = _event(chunk)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        return [results[index] for index in sorted(results)]


def _event(content: Json) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


async def _hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
