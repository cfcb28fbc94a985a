"""The failures that are not the fault of a request's content, and their HTTP statuses."""

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.server.api_error import ApiError


class MemoryBudgetError(MbuildError):
    """A request would take the server past a memory budget. It may succeed later."""


class ShutdownError(MbuildError):
    """The server is stopping, so it takes no new request, or has ended an open one."""

    def __init__(self) -> None:
        super().__init__("the server is shutting down")


def status_of(error: MbuildError) -> ApiError:
    if isinstance(error, MemoryBudgetError):
        return ApiError(429, str(error), code="memory_full")
    if isinstance(error, ShutdownError):
        return ApiError(503, str(error), code="shutting_down")
    return ApiError(500, str(error))
