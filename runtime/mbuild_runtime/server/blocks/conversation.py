"""Collects a request's blocks into typed messages, within the limits on their numbers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from mbuild_runtime.errors import InputError, brief_repr, prompt_too_long, require_object
from mbuild_runtime.protocol.messages import ImagePart, Message, Part, PastCall
from mbuild_runtime.protocol.requests import MAX_CALLS, MAX_MESSAGES, MAX_PARTS
from mbuild_runtime.utils.cancellation import raise_if_cancelled
from mbuild_runtime.utils.log import warn_unknown
from mbuild_runtime.utils.structs import read_struct

Fields = TypeVar("Fields", bound=msgspec.Struct)
Object = Mapping[str, Any]


class Conversation:
    """The messages so far. Neighbours that have the same role become one message."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._parts: list[Part] = []
        self._entries = {"messages": 0, "parts": 0}
        self._calls = 0

    def entries(
        self, path: str, values: Sequence[object], kind: str
    ) -> Iterator[tuple[str, Object]]:
        """Yields each object of a list of "messages" or "parts" with its path, if they all fit."""
        limit = MAX_MESSAGES if kind == "messages" else MAX_PARTS
        self._entries[kind] += len(values)
        if self._entries[kind] > limit:
            raise prompt_too_long(f"it has more than {limit:,} {kind}")
        for i, value in enumerate(values):
            raise_if_cancelled()
            yield f"{path}[{i}]", require_object(f"{path}[{i}]", value)

    def add(self, role: str, parts: Sequence[Part]) -> None:
        image = next((part for part in parts if isinstance(part, ImagePart)), None)
        if image and role != "user":
            raise InputError(f"{image.name} is an image, which only a user or a tool may send")
        if not self.messages or self.messages[-1].role != role:
            self._parts = []
            self.messages.append(Message(role, self._parts))
        self._parts += filter(None, parts)

    def add_call(self, call: PastCall) -> None:
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise prompt_too_long(f"it has more than {MAX_CALLS:,} tool calls")
        self.add("assistant", [])
        self.messages[-1].calls.append(call)

    def add_result(self, call_id: str, parts: Sequence[Part]) -> None:
        self.messages.append(Message("tool", list(filter(None, parts)), call_id=call_id))


def read_fields(
    struct: type[Fields], value: object, path: str, place: str, labels: Collection[str] = ()
) -> Fields:
    """Reads an object in which null counts as absent, and logs its unknown fields.

    `place` names such objects in the log. `labels` are fields that have no effect on a prompt.
    """
    content = {key: each for key, each in require_object(path, value).items() if each is not None}
    fields = read_struct(struct, content, path, strict=False)
    known = {"type", *struct.__struct_fields__, *labels}
    warn_unknown(place, (key for key in content if key not in known))
    return fields


def unsupported_type(path: str, value: Object, reason: str) -> InputError:
    kind = brief_repr(value.get("type"))
    return InputError(f"{path} is of type {kind}, which is not supported: {reason}")
