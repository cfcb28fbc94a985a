"""Parses a client's JSON, after counting its values.

A few bytes can make a Python object. So the size of a body does not bound the time and memory that
parsing it takes, but the number of its values does.
"""

import json
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from mbuild_runtime.errors import InputError, past_context, require_object

MAX_VALUES = 5_000_000
MAX_OBJECTS = 1_000_000
"""The limit on strings, lists and objects together. They cost more than numbers do."""
# The parser gives up the GIL only when it calls Python code, as these make it do for each number.
_NUMBER_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),
    "parse_float": lambda text: float(text),
}


class _TooManyValuesError(InputError):
    pass


class _UnparsedPrompt(msgspec.Struct):
    prompt: msgspec.Raw


def parse_json(name: str, text: str | bytes) -> Any:
    """Unlike msgspec's parser, this passes NaN and lone surrogates on to their field's check."""
    is_large = len(text) > MAX_OBJECTS
    if is_large:
        _check_counts(name, text.encode(errors="replace") if isinstance(text, str) else text)
    try:
        return json.loads(text, **_NUMBER_HOOKS) if is_large else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def parse_body(data: bytes, context: int) -> dict[str, Any]:
    """Parses an HTTP request's body, for an engine whose context is `context` tokens."""
    try:
        return dict(require_object("the body", parse_json("the body", data)))
    except _TooManyValuesError:
        if (tokens := _count_prompt_ids(data)) >= context:
            raise past_context(tokens, context) from None
        raise


def _check_counts(name: str, data: bytes) -> None:
    # Punctuation inside strings also counts at first, because leaving it out takes longer.
    if _excess(data) and (excess := _excess(_without_string_contents(data))):
        raise _TooManyValuesError(f"{name} has more than {excess}")


def _excess(data: bytes) -> str | None:
    """Returns the limit that the JSON's punctuation exceeds, if it exceeds one."""
    if data.count(b",") >= MAX_VALUES:
        return f"{MAX_VALUES:,} JSON values"
    if data.count(b'"') // 2 + data.count(b"[") + data.count(b"{") > MAX_OBJECTS:
        return f"{MAX_OBJECTS:,} JSON strings, lists and objects"
    return None


def _without_string_contents(data: bytes) -> bytes:
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quote = codes == ord('"')
    return bytes(codes[is_quote | ~np.logical_xor.accumulate(is_quote)])


def _count_prompt_ids(data: bytes) -> int:
    """Returns the length of the body's `prompt` if that is a flat list of ids, and otherwise 0."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        prompt = bytes(msgspec.json.decode(data, type=_UnparsedPrompt).prompt)
        if prompt.rfind(b"[") == 0 and b'"' not in prompt:
            return prompt.count(b",") + 1
    return 0
