"""OpenAI-style messages, checked and read into one form."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mbuild_runtime.errors import InputError, require_flag, require_object, require_text
from mbuild_runtime.utils.log import warn_once

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_TYPES = ("image_url", "input_image", "image")
_READ = {"role", "content", "refusal", "reasoning", "reasoning_content", "prefix"}
_READ |= {"tool_calls", "tool_call_id"}


@dataclass(frozen=True)
class PastCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ImagePart:
    name: str
    """Where the request has it."""
    source: object


@dataclass(frozen=True)
class Message:
    role: str
    parts: list[str | ImagePart]
    reasoning: str = ""
    calls: list[PastCall] = field(default_factory=list)
    call_id: str = ""
    """Of the call that a tool message answers."""
    unfinished: bool = False
    """The reply continues this assistant message."""

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


def read_messages(messages: object, continue_final_message: bool) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    last = len(messages) - 1
    read = [
        _read_message(f"messages[{i}]", message, continue_final_message and i == last)
        for i, message in enumerate(messages)
    ]
    for i, message in enumerate(read):
        if message.images and message.role not in ("user", "tool"):
            raise InputError(
                f"{message.images[0].name} is an image, which only a user or a tool may send"
            )
        if message.unfinished and (i < last or message.role != "assistant" or message.calls):
            raise InputError(f"messages[{i}] cannot be continued: only a final assistant text can")
    return read


def _read_message(name: str, value: object, unfinished: bool) -> Message:
    message = require_object(name, value)
    if not isinstance(role := message.get("role"), str) or role not in _ROLES:
        raise InputError(f"{name}.role must be one of {', '.join(_ROLES)}, not {role!r}")
    if message.get("function_call"):
        raise InputError(f"{name}.function_call is not supported: use tool_calls")
    for key in message.keys() - _READ:
        if message[key] and (role, key) != ("tool", "name"):  # its call has the name
            warn_once(f"a message's {key!r:.80} has no place in the prompt, and is left out")

    parts, thoughts = _read_content(
        f"{name}.content", message.get("content") or message.get("refusal")
    )
    if stated := message.get("reasoning_content") or message.get("reasoning"):
        thoughts.insert(0, require_text(f"{name}.reasoning_content", stated))
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise InputError(f"{name}.tool_calls must be a list, in an assistant message")
    if thoughts and role != "assistant":
        parts, thoughts = [*thoughts, *parts], []
    return Message(
        _ROLES[role],
        parts,
        "\n".join(thoughts),
        [_read_call(f"{name}.tool_calls[{i}]", call) for i, call in enumerate(calls)],
        require_text(f"{name}.tool_call_id", message.get("tool_call_id") or ""),
        unfinished or require_flag(f"{name}.prefix", message.get("prefix") or False),
    )


def _read_content(name: str, content: object) -> tuple[list[str | ImagePart], list[str]]:
    """Its parts and its thoughts."""
    if not isinstance(content, list | tuple):
        return [] if content is None else [require_text(name, content)], []
    parts: list[str | ImagePart] = []
    thoughts = []
    for i, value in enumerate(content):
        where = f"{name}[{i}]"
        part = {"type": "text", "text": value} if isinstance(value, str) else value
        part = require_object(where, part)
        kind = str(part.get("type", "text"))
        if key := _TEXT_KEYS.get(kind):
            parts.append(require_text(f"{where}.{key}", part.get(key)))
        elif kind == "thinking":
            inner = _read_content(f"{where}.thinking", part.get("thinking"))[0]
            thoughts += [require_text(f"{where}.thinking", thought) for thought in inner]
        elif kind in _IMAGE_TYPES:
            source = next((part[key] for key in ("image_url", "image", "url") if key in part), None)
            parts.append(
                ImagePart(where, source.get("url") if isinstance(source, Mapping) else source)
            )
        else:
            raise InputError(f"{where} is of type {kind!r}, which is neither text nor an image")
    return [part for part in parts if part], thoughts


def _read_call(name: str, value: object) -> PastCall:
    call = require_object(name, value)
    function = require_object(f"{name}.function", call.get("function"))
    arguments: Any = function.get("arguments") or "{}"
    if isinstance(arguments, Mapping):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return PastCall(
        require_text(f"{name}.id", call.get("id") or ""),
        require_text(f"{name}.function.name", function.get("name")),
        require_text(f"{name}.function.arguments", arguments),
    )
