"""Reads and parses a request's body, within limits on its size, its memory and its time."""

import asyncio
import threading
import time

from starlette.requests import Request

from mbuild_runtime.openai.json_input import parse_body
from mbuild_runtime.server import connection
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.dialect import Json
from mbuild_runtime.server.memory_budget import Claim
from mbuild_runtime.utils.cancellation import raise_if_cancelled

MAX_BODY_BYTES = 32 * 2**20
_MIN_BYTES_PER_SECOND = 2**13
_LARGE_BODY_BYTES = 2**18
_parsing_large_body = threading.Lock()


async def read_body(request: Request, claim: Claim) -> bytes:
    """Returns the body. Only the bytes that have arrived count against the budget."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    now, patience = asyncio.get_running_loop().time, connection.CLIENT_TIMEOUT_SECONDS
    deadline = now() + patience
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                claim.add(len(chunk))
                body += chunk
                deadline = min(deadline + len(chunk) / _MIN_BYTES_PER_SECOND, now() + patience)
                timeout.reschedule(deadline)
    except TimeoutError:
        raise ApiError(408, f"the body stalled, or was too slow, at byte {len(body):,}") from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(
            413,
            f"the body is larger than {MAX_BODY_BYTES:,} bytes. "
            "In base64, an image takes a third more than its file does",
        )


def parse_in_turn(body: bytes, context: int) -> Json:
    """Returns the body's JSON object. It blocks, so it must not run on the event loop."""
    if len(body) < _LARGE_BODY_BYTES:
        return parse_body(body, context)
    # The parser holds the GIL. So large bodies take turns, and each then rests for as long as it
    # has worked, which leaves the event loop and the engine at least half of the time.
    with _parsing_large_body:
        raise_if_cancelled()
        start = time.thread_time()
        try:
            return parse_body(body, context)
        finally:
            time.sleep(time.thread_time() - start)
