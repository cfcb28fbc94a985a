"""Reads a JSON request body into structs, and remembers how the client spelled each field."""

import json
from collections.abc import Mapping
from typing import Any

from mbuild_runtime.errors import InputError, require_object
from mbuild_runtime.openai.fields import ALIASES, DEFAULT_ONLY, IGNORED, IGNORED_WITH_WARNING
from mbuild_runtime.utils.log import warn_once
from mbuild_runtime.utils.structs import Struct, read_struct


def parse_json(name: str, text: str | bytes) -> Any:
    """Unlike msgspec's parser, this passes NaN and lone surrogates on to their field's check."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def parse_body(data: bytes, context: int) -> dict[str, Any]:
    """Parses an HTTP request's body, for an engine whose context is `context` tokens."""
    return dict(require_object("the body", parse_json("the body", data)))


class RequestBody:
    """The fields of one request that have not been read yet. A null field counts as absent."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self._unread = {name: value for name, value in content.items() if value is not None}
        self._spellings = {name: name for name in content}

    def read(self, struct: type[Struct]) -> Struct:
        """Takes the fields that `struct` declares out of the body."""
        names = struct.__struct_fields__
        for name in names:
            self._spellings.setdefault(name, name)
        for alias, name in ALIASES.items():
            if name in names and alias in self._unread:
                if name in self._unread and self._unread[name] != self._unread[alias]:
                    raise InputError(f"{name} and {alias} disagree: keep one", field=name)
                self._unread[name] = self._unread.pop(alias)
                self.set_spelling(name, alias)
        values = {name: self._unread.pop(name) for name in names if name in self._unread}
        return read_struct(struct, values)

    def ignore(self, name: str) -> None:
        self._unread.pop(name, None)

    def reject_unread(self) -> None:
        """Raises for a field that no struct has read, unless it is safe to ignore."""
        for name, value in self._unread.items():
            is_empty = value is False or value in ("", [], {})
            if name in DEFAULT_ONLY:
                if value != DEFAULT_ONLY[name]:
                    default = json.dumps(DEFAULT_ONLY[name])
                    raise InputError(f"{name} can only be {default}", field=name)
            elif name in IGNORED or is_empty:
                continue
            elif name in IGNORED_WITH_WARNING:
                warn_once(f"a request's {name} has no effect")
            else:
                name = name[:80]
                raise InputError(f"{name} is not a field that this server supports", field=name)

    def set_spelling(self, field: str, spelling: str) -> None:
        """Records that the typed request's `field` came from the body's `spelling`."""
        self._spellings[field] = spelling

    def spelling(self, field: str | None) -> str | None:
        """Returns the client's name for an error's field, if it is a field of this body."""
        return None if field is None else self._spellings.get(field)
