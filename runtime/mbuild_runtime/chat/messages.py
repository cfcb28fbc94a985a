"""OpenAI-style messages, checked and reduced to plain text."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from mbuild_runtime.errors import InputError, require_text

_ROLES = ("system", "user", "assistant")


class Message(TypedDict):
    role: str
    content: str


def read_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    return [_read_message(f"messages[{i}]", message) for i, message in enumerate(messages)]


def _read_message(name: str, message: object) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{name} must be an object with a role and content")
    if (role := message.get("role")) not in _ROLES:
        raise InputError(f"{name}.role must be one of {', '.join(_ROLES)}, not {role!r}")
    for key, value in message.items():
        if value and key not in ("role", "content"):
            raise InputError(f"{name}.{key} is not supported")
    return {"role": role, "content": require_text(f"{name}.content", message.get("content"))}
