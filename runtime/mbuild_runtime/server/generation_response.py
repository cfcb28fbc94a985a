"""The HTTP response that runs a request's jobs, and cancels them if the client disconnects."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing
from functools import partial
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mbuild_runtime.engine.stream import delta_bytes
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.server.dialect import (
    Dialect,
    Json,
    LifecycleEvents,
    ResponseBuilder,
    error_response,
)
from mbuild_runtime.server.failures import status_of
from mbuild_runtime.server.memory_budget import Claim
from mbuild_runtime.utils.tasks import run_until

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_JSON_HEADERS = [(b"content-type", b"application/json")]
_LARGE_REPLY_TOKENS, _LARGE_REPLY_LOGPROB_ROWS = 2**15, 64
# Large replies share one thread, a piece at a time. More threads would only take more of the GIL.
_encoder = ThreadPoolExecutor(1, "mbuild-replies")


class GenerationResponse(Response):
    """Sends `deltas` in a dialect, and then closes `resources`. `claim` is the reply's."""

    def __init__(
        self,
        dialect: Dialect,
        builder: ResponseBuilder,
        deltas: AsyncGenerator[tuple[int, Delta], None],
        claim: Claim,
        resources: ExitStack,
    ) -> None:
        super().__init__()
        self._dialect, self._builder, self._deltas = dialect, builder, deltas
        self._claim, self._resources = claim, resources
        self._lifecycle = builder if isinstance(builder, LifecycleEvents) else None
        self._is_large = self._lifecycle is not None and self._lifecycle.is_large

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._resources:
            if self._builder.stream:
                sending = self._send_stream(send)
            else:
                sending = self._send_whole(scope, receive, send)
            await run_until(sending, stop=wait_for_disconnect(receive))

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            results = await self._run_jobs(None)
        except MbuildError as error:
            failure = status_of(error, self._builder.spelling)
            await error_response(self._dialect, failure)(scope, receive, send)
            return
        if self._is_large or _are_large(results):
            await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
            await _send_in_pieces(lambda: self._builder.encode_response(results), send)
            await send({"type": "http.response.body"})
        else:
            body = b"".join(self._builder.encode_response(results))
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        lifecycle, is_large = self._lifecycle, self._is_large
        if lifecycle:
            await self._send_events(lifecycle.first_events(), send, is_large)
        try:
            results = await self._run_jobs(send)
            events = self._builder.final_events(results)
            is_large |= lifecycle is not None and _are_large(results)
        except MbuildError as error:
            failure = status_of(error, self._builder.spelling)
            body = self._dialect.error_body(failure)
            events = lifecycle.error_events(failure) if lifecycle else [body]
        await self._send_events(events, send, is_large)
        await send({"type": "http.response.body", "body": self._dialect.end_of_stream})

    async def _run_jobs(self, send: Send | None) -> list[Result]:
        """Returns the jobs' results. With `send`, it also streams each delta's events."""
        results = {}
        async with aclosing(self._deltas):
            async for index, delta in self._deltas:
                self._claim.add(-delta_bytes(delta))
                if delta.result:
                    results[index] = delta.result
                if send and delta.prompt_logprobs:
                    await _send_in_pieces(partial(self._delta_frames, index, delta), send)
                elif send and (events := self._builder.events(index, delta)):
                    # A token has one event. Where there are more, some repeat what came before.
                    await self._send_events(events, send, self._is_large and len(events) > 1)
        return [results[index] for index in sorted(results)]

    async def _send_events(self, events: list[Json], send: Send, is_large: bool) -> None:
        if is_large:
            await _send_in_pieces(partial(self._frames, events), send)
        elif body := b"".join(self._frames(events)):
            await send({"type": "http.response.body", "body": body, "more_body": True})

    def _delta_frames(self, index: int, delta: Delta) -> Iterator[bytes]:
        return self._frames(self._builder.events(index, delta))

    def _frames(self, events: list[Json]) -> Iterator[bytes]:
        return chain.from_iterable(map(self._dialect.frame, events))


def _are_large(results: list[Result]) -> bool:
    tokens = sum(len(result.prompt_token_ids) + len(result.token_ids) for result in results)
    rows = sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) for each in results)
    return tokens >= _LARGE_REPLY_TOKENS or rows >= _LARGE_REPLY_LOGPROB_ROWS


async def _send_in_pieces(encode: Callable[[], Iterator[bytes]], send: Send) -> None:
    """Encodes each piece off the event loop, once the client has taken the one before."""
    loop = asyncio.get_running_loop()
    pieces = await loop.run_in_executor(_encoder, encode)
    while (piece := await loop.run_in_executor(_encoder, next, pieces, None)) is not None:
        await send({"type": "http.response.body", "body": piece, "more_body": True})


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
