"""Errors in OpenAI's form."""

import json

from starlette.responses import Response

from mbuild_runtime.openai.wire import Json

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: Json = {
            "error": {"message": message, "type": kind, "param": field, "code": code}
        }

    def response(self) -> Response:
        return json_response(self.body, self.status)


def json_response(content: Json, status: int = 200) -> Response:
    # ASCII, since a message may quote a lone surrogate from the request.
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")
