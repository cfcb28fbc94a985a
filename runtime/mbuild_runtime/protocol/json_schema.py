"""The limits on the size and depth of a request's JSON schemas."""

import json
from collections.abc import Mapping
from typing import Any

from mbuild_runtime.errors import InputError, require_text

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 256 * 1024, 64


def schema_text(name: str, schema: Mapping[str, Any]) -> str:
    """Returns the schema as compact JSON, or raises if it is too deep or too large."""
    level: list[Any] = [schema]
    too_large, values = InputError(f"{name} is larger than {MAX_SCHEMA_BYTES:,} bytes"), 0
    for _ in range(MAX_SCHEMA_DEPTH):
        values += sum(map(len, level))
        if values > MAX_SCHEMA_BYTES:
            raise too_large
        nested = (v.values() if isinstance(v, Mapping) else v for v in level)
        level = [v for each in nested for v in each if isinstance(v, Mapping | list | tuple)]
    if level:
        raise InputError(f"{name} is nested more than {MAX_SCHEMA_DEPTH} deep")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    if len(require_text(name, text).encode()) > MAX_SCHEMA_BYTES:
        raise too_large
    return text
