"""Errors whose message is meant for the user, and the checks that raise them."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any


class MbuildError(Exception):
    """A checkpoint, an engine folder or a running engine is at fault. The message says how."""


class InputError(MbuildError, ValueError):
    """A request or an option was refused, and nothing else was affected.

    The message starts with the field at fault, if one is.
    """


class ContextError(InputError):
    """The prompt is too long. Agents look for this, to shorten their history."""


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r:.200}")
    return value


def require_object(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be an object, not {value!r:.200}")
    return value


def require_integer(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise InputError(f"{name} must be an integer {bounds}, not {value!r:.200}")


def require_number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and least <= value <= most:  # type: ignore[operator]
        return float(value)
    raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r:.200}")


def require_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} is not valid Unicode at character {error.start}") from None
    return value
