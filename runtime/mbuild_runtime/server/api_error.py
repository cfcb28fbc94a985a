"""The error that the server sends to a client. A dialect decides what its body looks like."""

from typing import Self

from mbuild_runtime.errors import ContextError, InputError


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code

    @classmethod
    def bad_request(cls, error: InputError, field: str | None = None) -> Self:
        """`field` is the error's field in the client's spelling. The message will name it."""
        message = str(error)
        if field and field not in message:
            message = f"{field}: {message}"
        code = "context_length_exceeded" if isinstance(error, ContextError) else None
        return cls(400, message, field=field, code=code)
