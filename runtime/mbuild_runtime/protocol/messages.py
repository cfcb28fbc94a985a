"""The messages of a conversation, and the reader of OpenAI-style messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from mbuild_runtime.errors import InputError, brief_repr, in_field, require_object, require_text
from mbuild_runtime.utils.log import warn_once, warn_unknown
from mbuild_runtime.utils.structs import read_struct

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The key that holds the text, for each type of text part."""
_IMAGE_TYPES = ("image_url", "input_image", "image")
_FALLBACK_KEYS = {"refusal": "content", "reasoning": "reasoning_content"}
"""Keys that stand in for another key when that one is empty."""


@dataclass(frozen=True)
class PastCall:
    """A tool call that the assistant made earlier in the conversation."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class ImagePart:
    name: str
    """The image's place in the request, such as "messages[0].content[1]", for error messages."""
    source: object
    """A URL, base64, a path, bytes or a Pillow image."""


@dataclass(frozen=True)
class Thinking:
    text: str
    closed: bool = True
    """Whether [/THINK] follows the text."""


Part = str | ImagePart | Thinking


@dataclass(frozen=True)
class Message:
    role: str
    parts: Sequence[Part]
    calls: list[PastCall] = field(default_factory=list)
    call_id: str = ""
    """In a tool message, the id of the call that it is the result of."""
    name: str = ""
    """In a tool message, the name of the tool, if the client gave it."""
    unfinished: bool = False
    """Whether the reply continues this assistant message instead of starting a new one."""

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def reasoning(self) -> str:
        return "\n".join(part.text for part in self.parts if isinstance(part, Thinking))

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


class _MessageFields(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] = ""
    reasoning_content: str = ""
    tool_calls: list[Any] = []
    tool_call_id: str = ""
    prefix: bool = False


class _CallFields(msgspec.Struct):
    function: Mapping[Any, Any]
    id: str = ""


class _FunctionFields(msgspec.Struct):
    name: str
    arguments: Any = None


def without_empty_values(path: str, content: object) -> dict[str, Any]:
    """SDKs send null, "", [] or false for a field that is not set."""
    return {key: value for key, value in require_object(path, content).items() if value}


@in_field("messages")
def read_messages(messages: object, continue_final_message: bool) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    last = len(messages) - 1
    conversation = [
        _read_message(f"messages[{i}]", message, continue_final_message and i == last)
        for i, message in enumerate(messages)
    ]
    for i, message in enumerate(conversation):
        if message.images and message.role not in ("user", "tool"):
            raise InputError(
                f"{message.images[0].name} is an image, which only a user or a tool may send"
            )
        if message.unfinished and (i < last or message.role != "assistant" or message.calls):
            raise InputError(
                f"messages[{i}] cannot be continued: only the last message can, and it must be "
                "the assistant's, with no tool calls"
            )
    return conversation


def _read_message(path: str, value: object, continued: bool) -> Message:
    content = without_empty_values(path, value)
    for fallback, key in _FALLBACK_KEYS.items():
        if fallback in content:
            content.setdefault(key, content.pop(fallback))
    if continued:
        content["prefix"] = True
    fields = read_struct(_MessageFields, content, path)
    if "function_call" in content:
        raise InputError(f"{path}.function_call is not supported: use tool_calls")
    if fields.tool_calls and fields.role != "assistant":
        raise InputError(f"{path}.tool_calls is allowed only in an assistant message")
    if "name" in content and fields.role != "tool":
        warn_once("a message's 'name' has no place in the prompt, and is left out")
    known = ("name", *fields.__struct_fields__)
    warn_unknown("a message", (key for key in content if key not in known))

    parts = _read_content(f"{path}.content", fields.content)
    if fields.reasoning_content:
        parts.insert(0, Thinking(fields.reasoning_content, closed=bool(parts) or not fields.prefix))
    name = content.get("name", "") if fields.role == "tool" else ""
    return Message(
        role="system" if fields.role == "developer" else fields.role,
        parts=parts,
        calls=[_read_call(f"{path}.tool_calls[{i}]", c) for i, c in enumerate(fields.tool_calls)],
        call_id=fields.tool_call_id,
        name=require_text(f"{path}.name", name),
        unfinished=fields.prefix,
    )


def _read_content(path: str, content: object) -> list[Part]:
    if not isinstance(content, list | tuple):
        text = "" if content is None else require_text(path, content)
        return [text] if text else []
    parts: list[Part] = []
    for i, value in enumerate(content):
        part_path = f"{path}[{i}]"
        part = require_object(part_path, {"text": value} if isinstance(value, str) else value)
        kind = part.get("type", "text")
        if isinstance(kind, str) and kind in _TEXT_KEYS:
            key = _TEXT_KEYS[kind]
            parts.append(require_text(f"{part_path}.{key}", part.get(key)))
        elif kind == "thinking":
            text = _read_thinking(f"{part_path}.thinking", part.get("thinking"))
            parts.append(Thinking(text, closed=part.get("closed") is not False))
        elif kind in _IMAGE_TYPES:
            parts.append(ImagePart(part_path, _image_source(part)))
        else:
            raise InputError(
                f"{part_path} is of type {brief_repr(kind)}, which is neither text nor an image"
            )
    return [part for part in parts if part]


def _read_thinking(path: str, thinking: object) -> str:
    """Mistral's API gives a thinking part's text as a list of text parts."""
    return "\n".join(require_text(path, part) for part in _read_content(path, thinking))


def _image_source(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in ("image_url", "image", "url") if key in part), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _read_call(path: str, value: object) -> PastCall:
    call = read_struct(_CallFields, without_empty_values(path, value), path)
    function = read_struct(_FunctionFields, call.function, f"{path}.function")
    arguments = function.arguments or "{}"
    if isinstance(arguments, Mapping):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return PastCall(call.id, function.name, require_text(f"{path}.function.arguments", arguments))
