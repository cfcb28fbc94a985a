"""Reads user input into msgspec structs, with errors that name the field in plain words."""

from collections.abc import Mapping
from functools import cache
from numbers import Integral
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from mbuild_runtime.errors import InputError, brief_repr, in_field, require_object, require_text

Struct = TypeVar("Struct", bound=msgspec.Struct)

# msgspec raises the second when it compares a lone surrogate with a Literal.
_CONVERSION_ERRORS = (msgspec.ValidationError, UnicodeEncodeError)
_DESCRIPTIONS: dict[type[inspect.Type], str] = {
    inspect.BoolType: "true or false",
    inspect.FloatType: "a number",
    inspect.StrType: "a string",
    inspect.ListType: "a list",
    inspect.DictType: "an object",
    inspect.StructType: "an object",
}


def read_struct(
    struct: type[Struct], content: object, path: str = "", *, strict: bool = True
) -> Struct:
    """Converts a mapping to `struct`, and ignores the keys that `struct` does not declare.

    `path` is the mapping's place in the input, such as "messages[0]", for error messages.
    Unless `strict`, "5" and 5.0 are also integers, and "true" and 1 are also booleans.
    """
    mapping = require_object(path, content)
    prefix = f"{path}." if path else ""
    values = {name: mapping[name] for name in struct.__struct_fields__ if name in mapping}
    for name, value in values.items():
        if isinstance(value, str):
            with in_field(name):
                require_text(prefix + name, value)
        elif isinstance(value, set | frozenset):  # msgspec would take it as a list, in any order
            raise InputError(f"{prefix}{name} cannot be a set", field=name)
    try:
        return msgspec.convert(values, struct, strict=strict)
    except _CONVERSION_ERRORS:
        _raise_for_invalid_field(struct, values, prefix, strict)
        raise


def read_keywords(struct: type[Struct], keywords: Mapping[str, Any]) -> Struct:
    """Checks a Python call's keyword arguments. An unknown one is a TypeError, as in any call."""
    values = msgspec.structs.asdict(struct(**keywords))
    for name, value in values.items():
        if isinstance(value, Integral) and not isinstance(value, bool):
            values[name] = int(value)  # msgspec does not know NumPy's integers
    return read_struct(struct, values)


@cache
def field_types(struct: type[msgspec.Struct]) -> dict[str, inspect.Type]:
    """Returns the type of each field. For an optional field, it is the type other than None."""
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    return {field.name: _without_none(field.type) for field in info.fields}


def _without_none(info: inspect.Type) -> inspect.Type:
    if isinstance(info, inspect.Metadata):
        return msgspec.structs.replace(info, type=_without_none(info.type))
    if not isinstance(info, inspect.UnionType):
        return info
    types = tuple(each for each in info.types if not isinstance(each, inspect.NoneType))
    return types[0] if len(types) == 1 else inspect.UnionType(types)


def _raise_for_invalid_field(
    struct: type[msgspec.Struct], values: Mapping[str, Any], prefix: str, strict: bool
) -> None:
    """Converts one field at a time, because msgspec names the field only inside its message."""
    for field in msgspec.structs.fields(struct):
        name = field.name
        if name not in values:
            if field.required:
                raise InputError(f"{prefix}{name} is missing", field=name) from None
            continue
        try:
            msgspec.convert(values[name], field.type, strict=strict)
        except _CONVERSION_ERRORS:
            expected = _describe(field_types(struct)[name])
            message = f"{prefix}{name} must be {expected}, not {brief_repr(values[name])}"
            raise InputError(message, field=name) from None


def _describe(info: inspect.Type) -> str:
    match info:
        case inspect.Metadata():
            return _describe(info.type)
        case inspect.UnionType():
            return " or ".join(map(_describe, info.types))
        case inspect.LiteralType():
            return " or ".join(map(repr, info.values))
        case inspect.VarTupleType():
            return f"a list in which each entry is {_describe(info.item_type)}"
        case inspect.IntType(ge=None):
            return "an integer"
        case inspect.IntType(le=None):
            return f"an integer of at least {info.ge}"
        case inspect.IntType():
            return f"an integer from {info.ge} to {info.le}"
    return _DESCRIPTIONS[type(info)]
