"""The typed request that every front end builds, and that `InputProcessor` turns into jobs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from mbuild_runtime.protocol.messages import Message, read_messages
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import NO_TOOLS, ToolUse, read_tool_use


@dataclass(frozen=True)
class CompletionRequest:
    """A request to continue a prompt, which is text or token ids."""

    prompt: str | Iterable[int]
    params: SamplingParams
    n: int = 1
    """The number of replies to sample."""


@dataclass(frozen=True)
class ChatRequest:
    """A request for the assistant's reply to a conversation."""

    messages: list[Message]
    params: SamplingParams
    n: int = 1
    """The number of replies to sample."""
    tool_use: ToolUse = NO_TOOLS


Request = CompletionRequest | ChatRequest


class ChatFields(msgspec.Struct):
    """The fields that accompany OpenAI-style messages, in Python and in JSON alike."""

    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False


def read_chat_request(
    messages: object, fields: ChatFields, params: SamplingParams, n: int = 1
) -> ChatRequest:
    """Builds a request from OpenAI-style messages and tools."""
    tool_use = read_tool_use(fields.tools or [], fields.tool_choice, fields.parallel_tool_calls)
    return ChatRequest(read_messages(messages, fields.continue_final_message), params, n, tool_use)
