"""Keeps a client's text from becoming control tokens while a chat template runs."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from mbuild_runtime.tokenizer.control_tokens import ControlTokens, Pieces


class Escaper:
    """Hides the first character of each control token's name in a client's text.

    Any name in the template's output is then the template's own.
    """

    def __init__(self, controls: ControlTokens) -> None:
        self._controls = controls
        self._prefixes = {name[:end] for name in controls.ids for end in range(1, len(name))}
        self._longest = max(map(len, self._prefixes), default=0)
        # Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
        self.mark = f"9{secrets.randbelow(10**30):030}"
        """A string that no client can guess."""
        self._hidden = re.compile(rf"{self.mark}(\d{{7}})")

    def escape(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._controls.pattern.sub(lambda name: self._hide(name[0]), value)
        # The start of a name is hidden too, since the template may join it to the rest of one.
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, 0) - 1, -1):
            if text[start:end] in self._prefixes:
                return text[:start] + self._hide(text[start:])
        return text

    def _hide(self, text: str) -> str:
        return f"{self.mark}{ord(text[0]):07}{self.escape(text[1:])}"

    def split(self, output: str) -> Pieces:
        """Splits a template's output at its own control tokens, and restores the client's text."""
        return [
            self._hidden.sub(lambda found: chr(int(found[1])), piece)
            if isinstance(piece, str)
            else piece
            for piece in self._controls.split(output)
        ]
