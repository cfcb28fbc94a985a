"""Anthropic's error bodies."""

from mbuild_runtime.errors import ContextError, InputError
from mbuild_runtime.server.api_error import ApiError
from mbuild_runtime.server.dialect import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def bad_request(error: InputError, field: str | None) -> ApiError:
    """Agents recognize Anthropic's wording, and shorten their history."""
    if not isinstance(error, ContextError):
        return ApiError.bad_request(error, field)
    return ApiError(400, str(error).removeprefix("the "))
