"""The interface between the server and an HTTP API that it speaks, such as OpenAI's."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from starlette.responses import Response

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import InputError
from mbuild_runtime.openai.json_pieces import json_chunks
from mbuild_runtime.openai.request_body import RequestBody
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


@runtime_checkable
class LifecycleEvents(Protocol):
    """What a `ResponseBuilder` also has if its stream announces its own start and failure."""

    is_large: bool
    """Whether the response, and the events that repeat it, are slow to encode even if short."""

    def first_events(self) -> list[Json]:
        """Returns the events that are sent before the prompt is computed."""

    def error_events(self, error: ApiError) -> list[Json]:
        """Returns the stream's last events, in place of the dialect's error body."""


class FixedReply:
    """The `ResponseBuilder` of a route that generates nothing. `content` is its whole response.

    The constructor encodes `content`, in which an iterator may stand for a long list.
    """

    stream = False

    def __init__(self, content: Json) -> None:
        self.jobs: list[Job] = []
        self._chunks = list(json_chunks(content))

    def spelling(self, field: str | None) -> str | None:
        return field

    def encode_response(self, results: list[Result]) -> Iterator[bytes]:
        return iter(self._chunks)

    def events(self, index: int, delta: Delta) -> list[Json]:
        return []

    def final_events(self, results: list[Result]) -> list[Json]:
        return []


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

    def frame(self, event: Json) -> Iterable[bytes]:
        """Encodes one server-sent event. A large event comes in pieces, as a response does."""

    def error_body(self, error: ApiError) -> Json:
        """Returns the body of an error response, which is also the event that ends a stream."""


@contextmanager
def reading(
    content: Json,
    bad_request: Callable[[InputError, str | None], ApiError] = ApiError.bad_request,
) -> Iterator[RequestBody]:
    """Yields the body's fields. An InputError becomes a 400, in the client's spelling."""
    body = RequestBody(content)
    try:
        yield body
    except InputError as error:
        raise bad_request(error, body.spelling(error.field)) from None


def json_response(content: Json, status: int = 200) -> Response:
    # The body is ASCII, because an error may quote a lone surrogate from the request.
    return Response(json.dumps(content), status, _ERROR_HEADERS.get(status), "application/json")


def error_response(dialect: Dialect, error: ApiError) -> Response:
    return json_response(dialect.error_body(error), error.status)
