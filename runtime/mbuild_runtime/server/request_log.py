"""Gives each HTTP request an id, and logs one line about it when it ends."""

import logging
import secrets
import string
import time
import traceback
from collections.abc import Awaitable, Iterable
from http import HTTPStatus
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.utils.log import logger

ID_HEADERS = ("x-request-id", "request-id")  # Anthropic's SDK reads the second
_MAX_CHARACTERS = 256
_PROBES = ("/health", "/metrics")
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for a request that got no response
_SCOPE_KEY = "mbuild.record"


class RequestRecord:
    """What the log says about one request. It holds no text from the request's body or its reply.

    The engine's thread writes the output's counts and times, and the event loop writes the rest.
    """

    def __init__(
        self, headers: Iterable[tuple[bytes, bytes]], method: str = "", path: str = ""
    ) -> None:
        given = next((value for name, value in headers if name == b"x-request-id"), b"")
        printable = quote(given[:_MAX_CHARACTERS], safe=string.punctuation + " ")
        self.id = printable[:_MAX_CHARACTERS].strip() or secrets.token_hex(16)
        self.arrival = time.monotonic()
        self._method, self._path = method, path
        self.status: int | None = None
        self.is_answered = False
        """Whether the whole response was handed to the connection."""
        self.prompt_tokens: int | None = None
        self.cached_tokens = self.output_tokens = 0
        self.queue_seconds: float | None = None
        self.first_token_seconds: float | None = None
        self.finish_reasons: frozenset[str] = frozenset()
        self._error: tuple[int, str | None, str | None] | None = None

    @property
    def id_headers(self) -> list[tuple[bytes, bytes]]:
        return [(name.encode(), self.id.encode()) for name in ID_HEADERS]

    @property
    def _id_as_one_word(self) -> str:
        return self.id.replace(" ", "%20").replace('"', "%22")

    def log_crash(self, error: Exception) -> None:
        """Logs where a bug has raised `error`, but not its message, which may quote the prompt."""
        logger.error(
            "unexpected %s in request %s\nTraceback (most recent call last):\n%s",
            type(error).__name__,
            self._id_as_one_word,
            "".join(traceback.format_tb(error.__traceback__)).rstrip(),
        )

    def fail(self, error: ApiError) -> None:
        """Records the error's kind. Its message is left out, because it may quote the prompt."""
        self._error = error.status, error.code, error.field

    def disconnect(self) -> None:
        self._error = _CLIENT_CLOSED_REQUEST, "disconnected", None

    def log(self) -> None:
        if self._error is None and not self.is_answered:
            self.disconnect()
        outcome, code, field = self._error or (self.status or 0, None, None)
        level = logging.DEBUG if self._path in _PROBES else _level_of(outcome)
        if not logger.isEnabledFor(level):
            return
        has_started = self.prompt_tokens is not None
        # A stream has sent status 200 by the time that it fails.
        status = self.status if self.status == HTTPStatus.OK else outcome
        fields = {
            "id": self._id_as_one_word,
            "method": self._method or None,
            "route": quote(self._path[:_MAX_CHARACTERS]) or None,
            "status": status,
            "error": code or (HTTPStatus(outcome).name.lower() if outcome >= 400 else None),
            "field": field and quote(field[:_MAX_CHARACTERS], safe="[]", errors="replace"),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens if has_started else None,
            "output_tokens": self.output_tokens if has_started else None,
            "finish": ",".join(sorted(self.finish_reasons)) or None,
            "queue": _seconds(self.queue_seconds),
            "first_token": _seconds(self.first_token_seconds),
            "total": _seconds(time.monotonic() - self.arrival),
        }
        pairs = (f"{name}={value}" for name, value in fields.items() if value is not None)
        logger.log(level, "request %s", " ".join(pairs))


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope[_SCOPE_KEY]
    return record


async def run_logged(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs one request in `app`, adds its id to the response's headers, and logs it."""
    record = scope[_SCOPE_KEY] = RequestRecord(scope["headers"], scope["method"], scope["path"])

    def send_and_record(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            record.status = message["status"]
            message["headers"] = [*message.get("headers", ()), *record.id_headers]
        elif not message.get("more_body"):
            record.is_answered = True
        return send(message)

    try:
        await app(scope, receive, send_and_record)
    finally:
        record.log()


def _level_of(status: int) -> int:
    if status < 400 or status == _CLIENT_CLOSED_REQUEST:
        return logging.INFO
    return logging.ERROR if status == HTTPStatus.INTERNAL_SERVER_ERROR else logging.WARNING


def _seconds(value: float | None) -> str | None:
    return None if value is None else f"{value:.3f}s"
