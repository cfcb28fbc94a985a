"""Reads one JSON object of a config file, and reports any key that is neither read nor ignored."""

import json
import math
from pathlib import Path
from typing import Any, NoReturn

from mbuild.checkpoints.unread_keys import misspelling_of, names_other_maths, synonym_of
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.utils.json_file import read_json_object

_OFF: tuple[Any, ...] = (None, False, [], {})


class Fields:
    def __init__(self, content: dict[str, Any], path: Path, prefix: str = "") -> None:
        self._content, self.path, self._prefix = content, path, prefix
        self._unread = dict.fromkeys(content)
        self._defaults: dict[str, Any] = {}
        """The default that stood in for each key that was read and is absent."""

    @classmethod
    def read(cls, path: Path) -> "Fields":
        return cls(read_json_object(path), path)

    def completed_by(self, other: "Fields") -> "Fields":
        """Returns this object with the keys that only `other` states."""
        stated = {key: value for key, value in self._content.items() if value is not None}
        return Fields(other._content | stated, self.path, self._prefix)

    def __contains__(self, key: str) -> bool:
        return key in self._content

    def states(self, key: str) -> bool:
        return self._content.get(key) is not None

    def keys(self) -> list[str]:
        return list(self._content)

    def fail(self, key: str, problem: str) -> NoReturn:
        raise MbuildError(f"{self.path}: {self._prefix}{key} {problem}")

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the value and marks the key as read. Null counts as absent."""
        self._unread.pop(key, None)
        if key not in self._content:
            self._defaults[key] = default
        return default if self._content.get(key) is None else self._content[key]

    def count(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        return self.as_count(key, self._required(key, default), minimum=minimum)

    def as_count(self, key: str, value: Any, *, minimum: int = 1) -> int:
        if not _is_number(value) or value != int(value) or not minimum <= value < 2**31:
            self.fail(
                key, f"must be a whole number from {minimum} to 2^31, not {json.dumps(value)}"
            )
        return int(value)

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._required(key, default)
        if not _is_number(value) or value < 0 or (value == 0 and not zero):
            self.fail(key, f"must be a positive number, not {json.dumps(value)}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            self.fail(key, f"must be true or false, not {json.dumps(value)}")
        return value

    def items(self, key: str) -> list[Any]:
        """Returns a list. A single value counts as a list of one."""
        value = self.get(key, [])
        return value if isinstance(value, list) else [value]

    def block(self, key: str) -> "Fields | None":
        if (value := self.get(key)) is None:
            return None
        if not isinstance(value, dict):
            self.fail(key, f"must be an object, not {json.dumps(value)}")
        return Fields(value, self.path, f"{self._prefix}{key}.")

    def choice(self, key: str, *implemented: Any) -> Any:
        """Returns the value, which must be one of `implemented`. The first is the default."""
        if (value := self.get(key, implemented[0])) not in implemented:
            known = ", ".join(map(json.dumps, implemented))
            self.fail(key, f"is {json.dumps(value)}, and mbuild implements only {known}")
        return value

    def ignore(self, *keys: str) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def finish(self, *, strict: bool = True) -> None:
        """Refuses unread keys. Unless `strict`, it only notes those that change no result."""
        self.refuse_misspellings()
        unused = []
        for key in self._unread:
            if (value := self._content[key]) in _OFF:
                continue
            # Beside the key that it misspells, it is a leftover that every other reader ignores.
            leftover = misspelling_of(key, self._content.keys() - self._unread.keys())
            if strict or (names_other_maths(key) and not leftover):
                self.fail(key, f"is {json.dumps(value)}, which mbuild doesn't implement")
            unused.append(self._prefix + key)
        if unused:
            note(f"{self.path.name}: not using {', '.join(unused)}")

    def refuse_misspellings(self) -> None:
        """Refuses an unread key that was meant for one whose default has been used."""
        for key in self._unread:
            misspelt = misspelling_of(key, self._defaults)
            if (meant := misspelt or synonym_of(key, self._defaults)) is None:
                continue
            value, default = self._content[key], self._defaults[meant]
            if not (value in _OFF and default in _OFF) and (misspelt or value != default):
                self.fail(key, f"is not a key, and {meant} is missing: rename it or remove it")

    def _required(self, key: str, default: Any) -> Any:
        if (value := self.get(key, default)) is None:
            misspelt = [other for other in self._unread if misspelling_of(other, [key])]
            self.fail(key, f"is missing: rename {misspelt[0]}" if misspelt else "is missing")
        return value


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))
