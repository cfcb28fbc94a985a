"""Reads the Messages API's `system` and `messages` into typed messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct

from mbuild_runtime.errors import InputError, in_field, require_text
from mbuild_runtime.protocol.messages import ImagePart, Message, Part, PastCall, Thinking
from mbuild_runtime.server.blocks import reasoning
from mbuild_runtime.server.blocks.conversation import (
    Conversation,
    Fields,
    Object,
    read_fields,
    unsupported_type,
)
from mbuild_runtime.server.messages.tools import Toolbox

_LABELS = ("cache_control", "citations", "caller", "media_type", "parsed_output")
# Claude Code starts `system` with this line, whose changing values would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_CONTAINERS = ("document", "search_result")


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Text(Struct):
    text: str


class _Image(Struct):
    source: Mapping[Any, Any]


class _Document(Struct):
    source: Mapping[Any, Any]
    title: str = ""
    context: str = ""


class _SearchResult(Struct):
    content: list[Any]
    source: str = ""
    title: str = ""


class _Data(Struct):
    data: str


class _Url(Struct):
    url: str


class _Content(Struct):
    content: str | list[Any]


class _Thinking(Struct):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Struct):
    id: str
    name: str
    input: Mapping[Any, Any] = {}


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _ToolReference(Struct):
    tool_name: str


class _ToolChange(Struct):
    tool: Mapping[Any, Any]


class _Name(Struct):
    name: str


def read_conversation(
    system: str | list[Any], messages: Sequence[object], tools: Toolbox
) -> list[Message]:
    """Blocks that load or remove a tool change `tools`."""
    reader = _Reader(tools)
    with in_field("system"):
        reader.add_system(system)
    with in_field("messages"):
        if not messages:
            raise InputError("messages must be a list of at least one message")
        for path, message in reader.conversation.entries("messages", messages, "messages"):
            reader.add_message(path, read_fields(_Message, message, path, "a message"))
    conversation = reader.conversation.messages
    last = conversation[-1]
    if last.role == "assistant" and last.parts and not last.calls:
        conversation[-1] = replace(last, unfinished=True)
    return conversation


class _Reader:
    def __init__(self, tools: Toolbox) -> None:
        self.conversation, self._tools = Conversation(), tools

    def add_system(self, system: str | list[Any]) -> None:
        parts = [part for part in self._parts("system", system) if part]
        if len(parts) > 1 and isinstance(parts[0], str) and parts[0].startswith(_BILLING_HEADER):
            del parts[0]
        if parts:
            self.conversation.add("system", parts)

    def add_message(self, path: str, message: _Message) -> None:
        conversation, role = self.conversation, message.role
        if role == "system" and conversation.messages and conversation.messages[-1].role != role:
            # Agents add these between turns. As user text they keep their place in the prompt.
            role = "user"
        if isinstance(message.content, str) or not message.content:
            conversation.add(role, self._parts(path, message.content))
            return
        for at, block in conversation.entries(f"{path}.content", message.content, "parts"):
            match block.get("type"), role:
                case "tool_use", "assistant":
                    conversation.add_call(_call(at, _read(_ToolUse, block, at)))
                case "thinking", "assistant":
                    fields = _read(_Thinking, block, at)
                    text = fields.thinking or reasoning.unpack(f"{at}.signature", fields.signature)
                    conversation.add(role, [Thinking(text)] if text else [])
                case "redacted_thinking", "assistant":
                    conversation.add(role, [])  # only Anthropic can read it
                case "tool_result", "user":
                    self._add_result(at, _read(_ToolResult, block, at))
                case "tool_addition" | "tool_removal", _:
                    conversation.add(role, [self._change_tool(at, block)])
                case _:
                    conversation.add(role, self._block_parts(at, block))

    def _add_result(self, path: str, result: _ToolResult) -> None:
        parts = self._parts(f"{path}.content", result.content)
        if result.is_error:
            text = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {text}" if text else "Error")
        self.conversation.add_result(result.tool_use_id, parts)

    def _change_tool(self, path: str, block: Object) -> str:
        tool, path = _read(_ToolChange, block, path).tool, f"{path}.tool"
        if tool.get("type") == "tool_definition":
            name = self._tools.define(f"{path}.definition", tool.get("definition"))
        elif tool.get("type") == "tool_reference":
            name = _read(_Name, tool, path).name
        else:
            raise unsupported_type(path, tool, "the server connects to no MCP server")
        if block["type"] == "tool_addition":
            return self._load_tool(name)
        self._tools.remove(name)
        return f"The tool {name} is no longer available."

    def _load_tool(self, name: str) -> str:
        self._tools.load(name)
        return f"The tool {name} is now available."

    def _parts(self, path: str, content: str | list[Any], *, nested: bool = False) -> list[Part]:
        """With `nested`, the content is a document's or a search result's."""
        if isinstance(content, str):
            return [content]
        parts: list[Part] = []
        for at, block in self.conversation.entries(path, content, "parts"):
            if nested and block.get("type") in _CONTAINERS:
                raise unsupported_type(at, block, "only text and images may be nested here")
            parts += self._block_parts(at, block)
        return parts

    def _block_parts(self, path: str, block: Object) -> list[Part]:
        match block.get("type"):
            case "text":
                return [_read(_Text, block, path).text]
            case "image":
                source = _read(_Image, block, path).source
                return [ImagePart(path, _image_url(f"{path}.source", source))]
            case "document":
                document = _read(_Document, block, path)
                parts = self._document_parts(f"{path}.source", document.source)
                return [document.title, document.context, *parts]
            case "search_result":
                found = _read(_SearchResult, block, path)
                parts = self._parts(f"{path}.content", found.content, nested=True)
                return [found.title, found.source, *parts]
            case "tool_reference":
                return [self._load_tool(_read(_ToolReference, block, path).tool_name)]
        reason = (
            "use text, an image, a document, a search result, a user's tool_result, or the "
            "assistant's thinking or tool_use"
        )
        raise unsupported_type(path, block, reason)

    def _document_parts(self, path: str, source: Object) -> list[Part]:
        match source.get("type"):
            case "text":
                return [_read(_Data, source, path).data]
            case "content":
                content = _read(_Content, source, path).content
                return self._parts(f"{path}.content", content, nested=True)
        reason = "the server reads no PDF or stored file, so use a source of type text or content"
        raise unsupported_type(path, source, reason)


def _read(struct: type[Fields], block: Object, path: str) -> Fields:
    return read_fields(struct, block, path, "a content block", _LABELS)


def _image_url(path: str, source: Object) -> str:
    match source.get("type"):
        case "base64":
            return f"data:;base64,{_read(_Data, source, path).data}"
        case "url":
            return _read(_Url, source, path).url
    raise unsupported_type(path, source, "the server stores no files, so use base64 or a URL")


def _call(path: str, block: _ToolUse) -> PastCall:
    try:
        arguments = json.dumps(block.input, ensure_ascii=False)
    except RecursionError:
        raise InputError(f"{path}.input is nested too deeply") from None
    return PastCall(block.id, block.name, require_text(f"{path}.input", arguments))
