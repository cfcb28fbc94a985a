"""Parses tool calls as they are generated. The grammar guarantees that they are well formed."""

import codecs
import re
import secrets
from collections.abc import Mapping

from mbuild_runtime.chat.normalize import ID_CHARACTERS, ID_LENGTH
from mbuild_runtime.protocol.results import ToolCallDelta
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat

_LIST_HEADER = re.compile(r'\{"name": ?"([^"]+)", ?"arguments":$')


class CallParser:
    """Parses a reply's tokens, starting at its first [TOOL_CALLS] or <tool_call>.

    Tagged calls have no `call_format`, and their JSON is read as Mistral's list is.
    `names` maps each tool name that the model sees to the name that the client gave.
    """

    def __init__(self, call_format: ToolCallFormat | None, names: Mapping[str, str]) -> None:
        self._format, self._names = call_format, names
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = 0
        self._header = self._name = ""
        self._arguments: _JsonObject | None = None
        self.complete = False
        """Whether every call that has started has also ended."""

    def add(self, token: int, data: bytes) -> list[ToolCallDelta]:
        if markers := self._format:
            if token == markers.calls:
                self._header, self._name, self.complete = "", "", False
            elif token == markers.call_id:
                self._name = self._header  # what follows is the model's own id, which is not used
            elif token == markers.arguments:
                return [self._begin(self._name or self._header)]

        deltas, text = [], self._decoder.decode(data)
        while text:
            if self._arguments:
                taken, text = self._arguments.take(text)
                deltas += [ToolCallDelta(index=self._count - 1, arguments=taken)] if taken else []
                if self._arguments.closed:
                    self._arguments, self.complete = None, True
                continue
            self._header, text = self._header + text[0], text[1:]
            self.complete &= not self._header.endswith("{")
            if (found := _LIST_HEADER.search(self._header)) and found[1] in self._names:
                deltas.append(self._begin(found[1]))
        return deltas

    def _begin(self, name: str) -> ToolCallDelta:
        self._count, self._header, self._arguments = self._count + 1, "", _JsonObject()
        call_id = "".join(secrets.choice(ID_CHARACTERS) for _ in range(ID_LENGTH))
        return ToolCallDelta(index=self._count - 1, id=call_id, name=self._names[name])


class _JsonObject:
    """Finds the end of a JSON object whose text arrives in pieces."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped, self.closed = 0, False, False, False

    def take(self, text: str) -> tuple[str, str]:
        """Splits `text` into the part that belongs to the object, and the part after it."""
        text = text if self._depth else text.lstrip(" ")
        for i, character in enumerate(text):
            if self._escaped or character == "\\":
                self._escaped = not self._escaped
            elif character == '"':
                self._in_string = not self._in_string
            elif character in "{}" and not self._in_string:
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.closed = True
                    return text[: i + 1], text[i + 1 :]
        return text, ""
