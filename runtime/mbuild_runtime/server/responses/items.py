"""Reads the Responses API's input items into typed messages."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.protocol.messages import ImagePart, Message, Part, PastCall, Thinking
from mbuild_runtime.server.blocks import reasoning
from mbuild_runtime.server.blocks.conversation import (
    Conversation,
    Fields,
    Object,
    read_fields,
    unsupported_type,
)
from mbuild_runtime.server.responses.tools import Toolbox, custom_arguments, function_name

NOTHING_IS_STORED = "the server stores nothing, so send the whole conversation in input"
_ITEM_LABELS = ("id", "status", "phase", "caller")
_PART_LABELS = ("annotations", "logprobs", "detail", "prompt_cache_breakpoint", "parsed")


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any] = ""


class _FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str = ""
    namespace: str = ""


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str = ""
    namespace: str = ""


class _CallOutput(Struct):
    output: str | list[Any]
    call_id: str = ""


class _Reasoning(Struct):
    content: list[Any] = []
    summary: list[Any] = []
    encrypted_content: str = ""


class _AdditionalTools(Struct):
    tools: list[Any]


class _Text(Struct):
    text: str


class _Refusal(Struct):
    refusal: str


class _Image(Struct):
    image_url: str


class _File(Struct):
    file_data: str
    filename: str = ""


@in_field("input")
def read_input(instructions: str, items: str | Sequence[object], tools: Toolbox) -> list[Message]:
    """Tools that the items declare are added to `tools`."""
    conversation = Conversation()
    if instructions:
        conversation.add("system", [instructions])
    if isinstance(items, str):
        conversation.add("user", [items])
    else:
        for path, item in conversation.entries("input", items, "messages"):
            _add_item(conversation, path, item, tools)
    if not conversation.messages:
        raise InputError("input must be a string, or a list of at least one message")
    return conversation.messages


def _add_item(conversation: Conversation, path: str, item: Object, tools: Toolbox) -> None:
    def read(struct: type[Fields], *labels: str) -> Fields:
        return read_fields(struct, item, path, "an input item", (*_ITEM_LABELS, *labels))

    is_reference = "id" in item and not item.keys() & {"role", "content"}
    match item.get("type") or ("item_reference" if is_reference else "message"):
        case "message":
            message = read(_Message)
            role = "system" if message.role == "developer" else message.role
            conversation.add(role, _parts(conversation, f"{path}.content", message.content))
        case "function_call":
            call = read(_FunctionCall, "parsed_arguments")
            name = function_name(call.namespace, call.name)
            conversation.add_call(PastCall(call.call_id, name, call.arguments or "{}"))
        case "custom_tool_call":
            custom = read(_CustomCall)
            name = function_name(custom.namespace, custom.name)
            conversation.add_call(PastCall(custom.call_id, name, custom_arguments(custom.input)))
        case "function_call_output" | "custom_tool_call_output":
            result = read(_CallOutput, "name", "namespace")
            parts = _parts(conversation, f"{path}.output", result.output)
            conversation.add_result(result.call_id, parts)
        case "reasoning":
            if text := _reasoning_text(conversation, path, read(_Reasoning)):
                conversation.add("assistant", [Thinking(text)])
        case "additional_tools":
            tools.add(f"{path}.tools", read(_AdditionalTools, "role").tools)
        case "item_reference":
            raise InputError(f"{path} refers to a stored item, and {NOTHING_IS_STORED}")
        case _:
            reason = "an item must be a message, reasoning, or a call of a function or custom tool"
            raise unsupported_type(path, item, f"{reason} or its output")


def _reasoning_text(conversation: Conversation, path: str, item: _Reasoning) -> str:
    def joined(name: str, parts: list[Any]) -> str:
        entries = conversation.entries(f"{path}.{name}", parts, "parts")
        return "\n".join(
            read_fields(_Text, part, at, "a content part").text for at, part in entries
        )

    return (
        joined("content", item.content)
        or reasoning.unpack(f"{path}.encrypted_content", item.encrypted_content)
        or joined("summary", item.summary)
    )


def _parts(conversation: Conversation, path: str, content: str | list[Any]) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(*entry) for entry in conversation.entries(path, content, "parts")]


def _part(path: str, part: Object) -> Part:
    def read(struct: type[Fields]) -> Fields:
        return read_fields(struct, part, path, "a content part", _PART_LABELS)

    for name in ("file_id", "file_url"):
        if part.get(name):
            raise InputError(f"{path}.{name} is not supported: send the file as a data URL")
    match part.get("type"):
        case "input_text" | "output_text" | "text":
            return read(_Text).text
        case "refusal":
            return read(_Refusal).refusal
        case "input_image":
            return ImagePart(path, read(_Image).image_url)
        case "input_file":
            return _file_text(path, read(_File))
    raise unsupported_type(path, part, "a part must be text, an image or a text file")


def _file_text(path: str, file: _File) -> str:
    header, _, data = file.file_data.rpartition(",")
    error = InputError(f"{path}.file_data must be UTF-8 text in base64: no other file can be read")
    try:
        text = base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise error from None
    if "application/pdf" in header or text.startswith("%PDF-"):
        raise error
    return f"{file.filename}\n\n{text}" if file.filename else text
