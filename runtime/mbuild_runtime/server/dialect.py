"""The interface between the server and an HTTP API that it speaks, such as OpenAI's."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from starlette.responses import Response

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.server.api_error import ApiError

Json = dict[str, Any]

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ResponseBuilder(Protocol):
    """The jobs of one HTTP request, and the JSON for their output."""

    jobs: list[Job]
    stream: bool

    def spelling(self, field: str | None) -> str | None:
        """Returns the client's name for the field of an InputError that ends a job."""

    def encode_response(self, results: list[Result]) -> Iterator[bytes]:
        """Yields the body of a response that is not streamed. There is a result for each job.

        Each piece must take only milliseconds to encode, since that holds the GIL.
        """

    def events(self, index: int, delta: Delta) -> list[Json]:
        """Returns the stream's events for one delta of `jobs[index]`."""

    def final_events(self, results: list[Result]) -> list[Json]:
        """Returns the stream's last events, once every job has finished."""


class Dialect(Protocol):
    """How one route reads its requests, frames its streams and reports its errors."""

    end_of_stream: bytes
    """What follows the last event of a stream, even after an error."""

    def prepare(
        self,
        content: Json,
        processor: InputProcessor,
        model: str,
        user_agent: str,
        check_choices: Callable[[int], None],
    ) -> ResponseBuilder:
        """Turns a request's body into jobs, or raises ApiError. It runs on a worker thread.

        The server has already checked the body's `model` field, and removed it. `check_choices`
        takes the number of jobs before any is prepared, and raises ApiError if they cannot run.
        """

    def frame(self, event: Json) -> bytes:
        """Encodes one server-sent event."""

    def error_body(self, error: ApiError) -> Json:
        """Returns the body of an error response, which is also the event that ends a stream."""


def json_response(content: Json, status: int = 200) -> Response:
    # The body is ASCII, because an error may quote a lone surrogate from the request.
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(dialect: Dialect, error: ApiError) -> Response:
    return json_response(dialect.error_body(error), error.status)
