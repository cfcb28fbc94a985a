"""The keywords of JSON Schema, and the values that each may have."""

import re
from collections.abc import Callable
from typing import Any

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_integer(value: Any) -> bool:
    return is_number(value) and value == int(value)


def _is_count(value: Any) -> bool:
    return is_integer(value) and value >= 0


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_type(value: Any) -> bool:
    return value in TYPES


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _is_named_schemas(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


def _is_pattern_schemas(value: Any) -> bool:
    try:
        return _is_named_schemas(value) and all(map(re.compile, value))
    except re.error:
        return False


STRUCTURE: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: _is_type(value) or _list_of(_is_type)(value),
    "enum": lambda value: isinstance(value, list),
    "const": lambda value: True,
    "properties": _is_named_schemas,
    "additionalProperties": _is_schema,
    "items": lambda value: _is_schema(value) or _list_of(_is_schema)(value),
    "prefixItems": _list_of(_is_schema),
    "additionalItems": _is_schema,
    "allOf": _list_of(_is_schema),
    "anyOf": _list_of(_is_schema),
    "oneOf": _list_of(_is_schema),
}
"""A schema in which one of these has a wrong value is invalid."""

CONSTRAINTS: dict[str, Callable[[Any], bool]] = {
    "$ref": _is_text,
    "required": _list_of(_is_text),
    "patternProperties": _is_pattern_schemas,
    "pattern": _is_text,
    "format": _is_text,
    "minimum": is_number,
    "maximum": is_number,
    # In draft 4, these two are booleans that change the meaning of `minimum` and `maximum`.
    "exclusiveMinimum": lambda value: isinstance(value, int | float),
    "exclusiveMaximum": lambda value: isinstance(value, int | float),
    "multipleOf": lambda value: is_number(value) and value > 0,
    **{
        end + unit: _is_count
        for end in ("min", "max")
        for unit in ("Length", "Items", "Properties")
    },
}
"""If one of these has a wrong value, it counts as a keyword that cannot be enforced."""

UNENFORCEABLE: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "not": (False,),
    "if": (),
    "contains": (),
    "$dynamicRef": (),
    "$recursiveRef": (),
}
"""Keywords that a grammar cannot enforce, each with the values at which it constrains nothing."""
