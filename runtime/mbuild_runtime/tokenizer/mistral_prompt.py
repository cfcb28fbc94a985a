"""Encodes conversations with mistral-common.

Its validator is skipped, because chat/normalize.py has already fixed what it would reject.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.fim.request import FIMRequest
from mistral_common.protocol.instruct import messages as mistral
from mistral_common.protocol.instruct import tool_calls
from mistral_common.protocol.instruct.chunk import ImageURLChunk, TextChunk, ThinkChunk
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.image import ImageEncoding
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mbuild_runtime.errors import InputError
from mbuild_runtime.protocol.messages import ImagePart, Message, PastCall, Thinking
from mbuild_runtime.protocol.prompt_options import PromptOptions
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.surrogates import without_lone_surrogates
from mbuild_runtime.utils.log import warn_once


class MistralPrompts:
    """A text that has `tag_mark` holds a client's hidden tags, so `encode_escaped` encodes it."""

    def __init__(
        self,
        path: Path,
        version: int,
        *,
        has_thinking: bool,
        image_token: int | None,
        tag_mark: str,
        encode_escaped: Callable[[str], list[int]],
    ) -> None:
        self._version = version
        self._thinking_roles = {"assistant"} if has_thinking else set()
        if has_thinking and version < 15:
            self._thinking_roles.add("system")
        self._instruct = cast(Any, MistralTokenizer.from_file(path).instruct_tokenizer)
        text = self._instruct.tokenizer
        encode_plain = text.encode

        def encode(value: str, bos: bool, eos: bool) -> list[int]:
            value = without_lone_surrogates(value)
            if tag_mark not in value:
                return list(encode_plain(value, bos, eos))
            return [text.bos_id] * bos + encode_escaped(value) + [text.eos_id] * eos

        text.encode = encode
        self._normalizer = get_normalizer(text.version, text.model_settings_builder)
        self._settings_builder = text.model_settings_builder
        if image_token is not None:
            # This stands in for mistral-common's image encoder, so that an image is one [IMG].
            self._instruct.image_encoder = lambda _: ImageEncoding([image_token], np.empty(0))

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions,
    ) -> list[int]:
        if options.chat_template_kwargs.keys() - {"reasoning_effort"}:
            warn_once("chat_template_kwargs has no effect, since this engine has no Jinja template")
        # Only the end of a user's turn opens the assistant's, and only a user's turn has the
        # tools and the settings.
        last, settings = messages[-1], self._settings(options)
        if last.role == "assistant" and not last.unfinished and options.add_generation_prompt:
            messages = [*messages, Message("user", [])]
        if (tools or settings) and all(message.role != "user" for message in messages):
            first = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
            messages = [*messages[:first], Message("user", []), *messages[first:]]
        if self._version == 2:
            messages = list(_one_call_per_turn(messages))
        functions = (
            tool_calls.Function(
                name=names[tool.name],
                description=tool.description,
                parameters=dict(tool.parameters),
            )
            for tool in tools
        )
        try:
            request: Any = ChatCompletionRequest(
                messages=[part for m in messages for part in self._split(self._message(m, names))],
                tools=[tool_calls.Tool(function=function) for function in functions] or None,
                **settings,
            )
            merged = self._normalizer.from_chat_completion_request(request)
            merged.messages = [part for m in merged.messages for part in self._split(m)]
            return list(self._instruct.encode_instruct(merged).tokens)
        except (MistralCommonException, ValueError, RecursionError) as error:
            raise InputError(f"messages cannot be encoded: {error}") from None

    def _settings(self, options: PromptOptions) -> dict[str, Any]:
        """Returns the request's fields for v15's [MODEL_SETTINGS], as far as the model has them."""
        builder, schema = self._settings_builder, options.json_schema
        settings: dict[str, Any] = {}
        if builder and builder.reasoning_effort and options.reasoning_effort:
            settings["reasoning_effort"] = options.reasoning_effort
        if builder and builder.json_schema and schema == {"type": "object"}:
            settings["response_format"] = {"type": "json_object"}
        elif builder and builder.json_schema and schema is not None:
            named = {"name": "reply", "schema": dict(schema)}
            settings["response_format"] = {"type": "json_schema", "json_schema": named}
        return settings

    def encode_fim(self, prefix: str, suffix: str) -> list[int]:
        try:
            return list(self._instruct.encode_fim(FIMRequest(prompt=prefix, suffix=suffix)).tokens)
        except (MistralCommonException, ValueError) as error:
            raise InputError(f"the prompt and suffix cannot be encoded: {error}") from None

    def _message(self, message: Message, names: Mapping[str, str]) -> Any:
        content = list(self._chunks(message))
        if message.role == "system":
            return mistral.SystemMessage(content=content or "")
        if message.role == "user":
            return mistral.UserMessage(content=content or "")
        if message.role == "tool":
            name = names.get(message.name, message.name) or None
            return mistral.ToolMessage(
                content=content or "", tool_call_id=message.call_id, name=name
            )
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

    def _chunks(self, message: Message) -> Iterator[Any]:
        for part in message.parts:
            if isinstance(part, ImagePart):
                yield ImageURLChunk(image_url="")
            elif not isinstance(part, Thinking):
                yield TextChunk(text=part)
            elif message.role in self._thinking_roles:
                yield ThinkChunk(thinking=part.text, closed=part.closed)
            elif message.role == "assistant" and (message.texts or message.calls):
                warn_once("this model has no [THINK] token, so earlier reasoning is left out")
            else:
                yield TextChunk(text=part.text)

    def _split(self, message: Any) -> Iterator[Any]:
        """Splits a message with both text and tool calls in two. Before v7, no turn has both."""
        if getattr(message, "tool_calls", None) and message.content and self._version < 7:
            yield mistral.AssistantMessage(content=message.content)
            yield mistral.AssistantMessage(tool_calls=message.tool_calls)
        else:
            yield message


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    """Puts each result directly after its own call, since v2 has no ids to pair them by."""
    calls: dict[str, PastCall] = {}
    for message in messages:
        if message.role == "tool":
            yield Message("assistant", [], calls=[calls[message.call_id]])
        calls |= {call.id: call for call in message.calls}
        if message.texts or not message.calls:
            yield replace(message, calls=[])
