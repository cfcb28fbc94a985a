"""Encodes text and conversations with mistral-common.

Its validator is skipped, because chat/normalize.py has already fixed what it would reject.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct import messages as mistral
from mistral_common.protocol.instruct import tool_calls
from mistral_common.protocol.instruct.chunk import ImageURLChunk, TextChunk, ThinkChunk
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.image import ImageEncoding
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime.errors import InputError
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.utils.log import warn_once


class MistralPrompts:
    def __init__(self, path: Path, *, has_reasoning: bool) -> None:
        self._instruct: Any = MistralTokenizer.from_file(path).instruct_tokenizer
        self._text, self._has_reasoning = self._instruct.tokenizer, has_reasoning
        self._normalizer = get_normalizer(self._text.version, self._text.model_settings_builder)
        self._text_beside_calls = self._text.version.value != "v3"
        cast(Any, self._instruct).image_encoder = self._mark_image

    def _mark_image(self, _chunk: object) -> ImageEncoding:
        """Stands in for mistral-common's image encoder, so that an image becomes one [IMG]."""
        return ImageEncoding([self._text.get_special_token("[IMG]")], np.empty(0))

    def encode(self, text: str, *, start: bool) -> list[int]:
        try:
            return list(self._text.encode(text, bos=start, eos=False))
        except ValueError as error:  # the regex fails on a very long run of one character
            raise InputError(f"the prompt cannot be tokenized: {error}") from None

    def encode_chat(
        self, messages: list[Message], tools: list[Tool], names: Mapping[str, str]
    ) -> list[int]:
        if tools and all(message.role != "user" for message in messages):
            messages = [*messages, Message("user", [])]  # the tools are listed in a user's turn
        functions = (
            tool_calls.Function(
                name=names[tool.name],
                description=tool.description,
                parameters=dict(tool.parameters),
            )
            for tool in tools
        )
        request: Any = ChatCompletionRequest(
            messages=[part for m in messages for part in self._split(self._message(m, names))],
            tools=[tool_calls.Tool(function=function) for function in functions] or None,
        )
        try:
            merged = self._normalizer.from_chat_completion_request(request)
            merged.messages = [part for m in merged.messages for part in self._split(m)]
            return list(self._instruct.encode_instruct(merged).tokens)
        except (MistralCommonException, ValueError, RecursionError) as error:
            raise InputError(f"messages cannot be encoded: {error}") from None

    def _message(self, message: Message, names: Mapping[str, str]) -> Any:
        content: list[Any] = [
            TextChunk(text=part) if isinstance(part, str) else ImageURLChunk(image_url="")
            for part in message.parts
        ]
        if message.role == "system":
            return mistral.SystemMessage(content=content or "")
        if message.role == "user":
            return mistral.UserMessage(content=content or "")
        if message.role == "tool":
            return mistral.ToolMessage(content=content or "", tool_call_id=message.call_id)
        if message.reasoning and self._has_reasoning:
            closed = bool(content or not message.unfinished)
            content.insert(0, ThinkChunk(thinking=message.reasoning, closed=closed))
        elif message.reasoning and not (content or message.calls):
            content = [TextChunk(text=message.reasoning)]
        elif message.reasoning:
            warn_once("this model has no [THINK] token, so earlier reasoning is left out")
        calls = [
            tool_calls.ToolCall(
                id=call.id,
                function=tool_calls.FunctionCall(name=names[call.name], arguments=call.arguments),
            )
            for call in message.calls
        ]
        return mistral.AssistantMessage(
            content=content or None, tool_calls=calls or None, prefix=message.unfinished
        )

    def _split(self, message: Any) -> Iterator[Any]:
        """Splits a message with both text and tool calls in two, for v3, which has no such turn."""
        if getattr(message, "tool_calls", None) and message.content and not self._text_beside_calls:
            yield mistral.AssistantMessage(content=message.content)
            yield mistral.AssistantMessage(tool_calls=message.tool_calls)
        else:
            yield message
