"""Checks a block of YAML against a msgspec struct, and accepts the shorthand that people write."""

import difflib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import inspect

from mbuild_runtime.errors import InputError, require_object, require_text
from mbuild_runtime.utils.structs import field_types, read_struct
from mbuild_runtime.utils.units import parse_bytes


def read_block(struct: type[msgspec.Struct], content: object, path: str = "") -> dict[str, Any]:
    """Returns the keys that the block sets, with checked values. A null key is not set."""
    types, values = field_types(struct), {}
    for key, value in require_object(path, content).items():
        name = f"{path}.{key}" if path else key
        if key not in types:
            raise InputError(f"{name} is not a key{_suggestion(key, list(types))}")
        if value is not None:
            values[key] = _normalize(name, value, types[key])
    read_struct(struct, values, path)
    return values


def require_word(name: str, value: object) -> str:
    text = require_text(name, value)
    if not text.strip():
        raise InputError(f"{name} is empty")
    return text


def _normalize(name: str, value: Any, expected: inspect.Type) -> Any:
    """Expands shorthand: a size with a unit, a choice in capitals, or a list with no brackets."""
    match expected:
        case inspect.Metadata(extra={"size": True}):
            try:
                return parse_bytes(str(value))
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
        case inspect.Metadata():
            return _normalize(name, value, expected.type)
        case inspect.StructType():
            return read_block(expected.cls, value, name)
        case inspect.VarTupleType():
            items = value if isinstance(value, list) else [value]
            if not items:
                raise InputError(f"{name} is empty")
            return tuple(_normalize(name, item, expected.item_type) for item in items)
        case inspect.LiteralType():
            choice, choices = str(value).lower(), [str(each) for each in expected.values]
            if choice not in choices:
                raise InputError(f"{name} cannot be {value!r}{_suggestion(choice, choices)}")
            return choice
        case inspect.StrType():
            return require_word(name, value)
    return value


def _suggestion(given: object, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(given), known, 1)
    return f": did you mean {close[0]}?" if close else f". The choices are {', '.join(known)}"
