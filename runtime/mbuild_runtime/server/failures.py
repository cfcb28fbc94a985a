"""The server's own failures, and the HTTP status of each kind of failure."""

from collections.abc import Callable

from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.server.api_error import ApiError


class MemoryBudgetError(MbuildError):
    """A request would take the server past a memory budget. It may succeed later."""


class ShutdownError(MbuildError):
    """The server is stopping, so it takes no new request, or has ended an open one."""

    def __init__(self) -> None:
        super().__init__("the server is shutting down")


def status_of(
    error: MbuildError, spelling: Callable[[str | None], str | None] = lambda field: field
) -> ApiError:
    """`spelling` gives the client's name for the field of an InputError."""
    if isinstance(error, InputError):
        return ApiError.bad_request(error, spelling(error.field))
    if isinstance(error, MemoryBudgetError):
        return ApiError(429, str(error), code="memory_full")
    if isinstance(error, ShutdownError):
        return ApiError(503, str(error), code="shutting_down")
    return ApiError(500, str(error))
