"""The errors that users see, and checks of single values that raise them."""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 200, 200


class MbuildError(Exception):
    """An expected failure of a checkpoint, an engine folder or a running engine."""


class InputError(MbuildError, ValueError):
    """A request or an option is invalid. The engine and its other requests are not affected.

    `field` is the top-level field or option that caused the error, if a single one did.
    """

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        self.field = field


class ContextError(InputError):
    """The prompt does not fit in the context. Agents detect this, and shorten their history."""

    tokens: int | None = None
    """The length of the prompt, if all of it was counted."""
    context: int | None = None


def prompt_too_long(reason: str, context: int | None = None) -> ContextError:
    """LangChain and LiteLLM recognize this error by its wording, so keep both of its phrases."""
    limit = f". This model's maximum context length is {context} tokens" if context else ""
    return ContextError(f"the prompt is too long: {reason}{limit}", field="prompt")


def past_context(tokens: int | str, context: int) -> ContextError:
    reason = f"it has {tokens} tokens, and the context is {context}, which must also hold the reply"
    error = prompt_too_long(reason, context)
    error.tokens, error.context = tokens if isinstance(tokens, int) else None, context
    return error


@contextmanager
def in_field(field: str | None) -> Iterator[None]:
    """Sets `field` on any InputError that is raised in the block."""
    try:
        yield
    except InputError as error:
        error.field = field
        raise


def brief_repr(value: object) -> str:
    """Quotes a value for an error message, without first formatting all of a huge one."""
    return _BRIEF.repr(value)[:200]


def require_object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be an object, not {brief_repr(value)}")
    return value


def require_at_most(name: str, values: Sized, limit: int) -> None:
    if len(values) > limit:
        raise InputError(f"{name} has {len(values):,} entries, and the limit is {limit:,}")


def require_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Accepts NumPy's integers too, but not booleans."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if minimum <= integer <= maximum:
            return integer
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    raise InputError(f"{name} must be an integer {bounds}, not {brief_repr(value)}")


def require_number(name: str, value: object, minimum: float, maximum: float) -> float:
    """Accepts NumPy's numbers too, but not booleans or NaN."""
    if isinstance(value, Real) and not isinstance(value, bool) and minimum <= value <= maximum:  # type: ignore[operator]
        return float(value)
    raise InputError(
        f"{name} must be a number from {minimum:g} to {maximum:g}, not {brief_repr(value)}"
    )


def require_text(name: str, value: object) -> str:
    """Rejects lone surrogates, which JSON can carry but no tokenizer can encode."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}") from None
    return value
