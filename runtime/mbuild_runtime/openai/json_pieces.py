"""Encodes a large response in small pieces, so that no one call holds the GIL for long."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import msgspec

_ITEMS_PER_PIECE = 64
_encode_as_ascii = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: object) -> str:
    """The output is ASCII, because some clients also split lines at characters such as U+2028."""
    with suppress(UnicodeEncodeError, TypeError):  # a lone surrogate, or a subclass of float
        if (data := msgspec.json.encode(value)).isascii():  # it is several times as fast
            return data.decode()
    return _encode_as_ascii(value)


def json_pieces(value: object) -> Iterator[str]:
    """Yields the JSON of `value`, in which an iterator stands for a list that is never held whole.

    An iterator may be inside dicts and tuples, but not inside a list or another iterator.
    """
    if isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield f"{',' if index else ''}{encode(key)}:"
            yield from json_pieces(member)
        yield "}"
    elif isinstance(value, tuple):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        separator = ""
        while items := list(islice(value, _ITEMS_PER_PIECE)):
            yield separator + encode(items)[1:-1]
            separator = ","
        yield "]"
    else:
        yield encode(value)


def json_chunks(value: object, size: int = 2**16) -> Iterator[bytes]:
    """Yields the JSON of `value` in chunks, all but the last of at least `size` bytes."""
    chunk = bytearray()
    for piece in json_pieces(value):
        chunk += piece.encode()
        if len(chunk) >= size:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
