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
    """Agents read both numbers from Anthropic's wording, to decide how much history to drop."""
    if not isinstance(error, ContextError):
        return ApiError.bad_request(error, field)
    if error.tokens and error.context:
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
    else:
        message = str(error).removeprefix("the ")
    return ApiError(400, message)
