"""The failures that are not the fault of a request's content, and their HTTP statuses."""

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.server.api_error import ApiError


class MemoryBudgetError(MbuildError):
    """A request would take the server past a memory budget. It may succeed later."""


class ShutdownError(MbuildError):
    """The server is stopping, and the time for open requests to finish has run out."""


def status_of(error: MbuildError) -> ApiError:
    if isinstance(error, MemoryBudgetError):
        return ApiError(429, str(error), code="memory_full")
    return ApiError(503 if isinstance(error, ShutdownError) else 500, str(error))
