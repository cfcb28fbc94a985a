"""Keeps a client's text from passing for the tags that mark tools, calls and results."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mbuild_runtime.protocol.messages import Message, Part, PastCall, Thinking
from mbuild_runtime.protocol.tools import Tool

_TAGS = [
    f"<{slash}{name}>" for name in ("tool_call", "tool_response", "tools") for slash in ("", "/")
]
# The start of a tag is hidden at the end of a text, since a template may join it to the rest.
_STARTS = sorted({tag[:end] for tag in _TAGS for end in range(1, len(tag))})
_SPELLINGS = _TAGS + _STARTS
_PATTERN = re.compile(rf"{'|'.join(_TAGS)}|(?:{'|'.join(_STARTS)})(?=\s*\Z)")


class Spelled(str):
    """A client's tag. It gets one token for each character, so it never has a real tag's tokens."""


class TagEscaper:
    """Hides each tag in a client's text while the prompt is written, and then restores it."""

    def __init__(self) -> None:
        # Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
        self.mark = f"8{secrets.randbelow(10**30):030}"
        self._hidden = re.compile(rf"{self.mark}(\d\d)")

    def message(self, message: Message) -> Message:
        parts, calls = list(map(self._part, message.parts)), list(map(self._call, message.calls))
        return replace(message, parts=parts, calls=calls, name=self._text(message.name))

    def tool(self, tool: Tool) -> Tool:
        description, parameters = self._text(tool.description), self.value(tool.parameters)
        return replace(tool, description=description, parameters=parameters)

    def value(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.value, value))
        return self._text(value) if isinstance(value, str) else value

    def split(self, text: str) -> Iterator[str]:
        """Splits part of a prompt at the client's tags, which come back as `Spelled`."""
        for i, piece in enumerate(self._hidden.split(text)):
            if piece:
                yield Spelled(_SPELLINGS[int(piece)]) if i % 2 else piece

    def _text(self, text: str) -> str:
        return _PATTERN.sub(lambda tag: f"{self.mark}{_SPELLINGS.index(tag[0]):02}", text)

    def _part(self, part: Part) -> Part:
        if isinstance(part, Thinking):
            return replace(part, text=self._text(part.text))
        return self._text(part) if isinstance(part, str) else part

    def _call(self, call: PastCall) -> PastCall:
        arguments = call.arguments
        with suppress(ValueError):  # JSON can also spell a tag with \u003c
            arguments = json.dumps(json.loads(arguments), ensure_ascii=False)
        return replace(call, arguments=self._text(arguments))
