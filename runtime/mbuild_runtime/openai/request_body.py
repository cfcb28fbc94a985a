"""Reads a JSON request body into structs, and remembers how the client spelled each field."""

from collections.abc import Mapping
from typing import Any

from mbuild_runtime.errors import InputError
from mbuild_runtime.openai.fields import ALIASES, LABELS, NEUTRAL_VALUES, UNSUPPORTED
from mbuild_runtime.utils.log import warn_once, warn_unknown
from mbuild_runtime.utils.structs import Struct, read_struct


class RequestBody:
    """The fields of one request that have not been read yet. A null field counts as absent."""

    def __init__(self, content: Mapping[str, Any], path: str = "") -> None:
        """`path` names the field that holds `content`, if that is a nested object."""
        self._path = path
        self._unread = {name: value for name, value in content.items() if value is not None}
        self._spellings = {name: name for name in content}

    def read(self, struct: type[Struct]) -> Struct:
        """Takes the fields that `struct` declares out of the body.

        As in vLLM, a number or a boolean may be written as a string.
        """
        names = struct.__struct_fields__
        for name in names:
            self._spellings.setdefault(name, name)
        for alias, name in ALIASES.items():
            if name in names:
                self.rename(alias, name)
        values = {name: self._unread.pop(name) for name in names if name in self._unread}
        return read_struct(struct, values, self._path, strict=False)

    def rename(self, alias: str, name: str) -> None:
        """Makes the body's `alias`, if it has one, stand for the field `name`."""
        if alias in self._unread:
            self.put(name, self._unread.pop(alias), spelling=alias)

    def put(self, name: str, value: object, *, spelling: str | None = None) -> None:
        """Sets the field `name` to a value that the client gave, perhaps as `spelling`."""
        if self._unread.get(name, value) != value:
            if spelling != "max_completion_tokens":
                raise InputError(f"{name} and {spelling} disagree: keep one", field=name)
            warn_once("a request's max_completion_tokens overrides its max_tokens")  # as in vLLM
        self._unread[name] = value
        self.set_spelling(name, spelling or name)

    def replace_value(self, name: str, old: object, new: object) -> bool:
        """Gives the field the value `new` if it has the value `old`, and returns whether it did."""
        if found := type(self._unread.get(name)) is type(old) and self._unread[name] == old:
            self._unread[name] = new
        return found

    def set_default(self, name: str, value: object) -> None:
        self._unread.setdefault(name, value)

    def check_unread(self, unsupported: Mapping[str, str] = UNSUPPORTED) -> None:
        """Raises for an unread field that would change the reply, and logs the other ones."""
        for name, reason in unsupported.items():
            value = self._unread.pop(name, False)
            if value is not False and value not in ("", [], {}, NEUTRAL_VALUES.get(name)):
                place = f"{self._path}.{name}" if self._path else name
                raise InputError(f"{place} is not supported: {reason}", field=name)
        unknown = (name for name in self._unread if name not in LABELS)
        warn_unknown(self._path or "a request", unknown)

    def set_spelling(self, field: str, spelling: str) -> None:
        """Records that the typed request's `field` came from the body's `spelling`."""
        self._spellings[field] = spelling

    def spelling(self, field: str | None) -> str | None:
        """Returns the client's name for an error's field, if it is a field of this body."""
        return None if field is None else self._spellings.get(field)
