"""The typed request that every front end builds, and that `InputProcessor` turns into jobs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from mbuild_runtime.errors import in_field, prompt_too_long
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.messages import ImagePart, Message, read_messages
from mbuild_runtime.protocol.prompt_options import DEFAULT_OPTIONS, PromptOptions
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import NO_TOOLS, ToolUse, read_tool_use

MAX_MESSAGES, MAX_PARTS, MAX_CALLS = 2**14, 2**15, 2**13


@dataclass(frozen=True)
class CompletionRequest:
    """A request to continue a prompt, which is text or token ids."""

    prompt: str | Iterable[int]
    params: SamplingParams
    n: int = 1
    """The number of replies to sample."""
    add_special_tokens: bool = True
    """Whether a prompt that is text gets the tokenizer's start token."""
    exact_bad_words: bool = False
    """Whether a bad word is banned only as it is written, and not also after a space."""
    images: Sequence[ImagePart] = ()
    """The image for each [IMG] in a prompt that is text."""
    suffix: str | None = None
    """The text after the gap that the reply fills in."""


@dataclass(frozen=True)
class ChatRequest:
    """A request for the assistant's reply to a conversation."""

    messages: list[Message]
    params: SamplingParams
    n: int = 1
    """The number of replies to sample."""
    tool_use: ToolUse = NO_TOOLS
    options: PromptOptions = DEFAULT_OPTIONS
    exact_bad_words: bool = False


Request = CompletionRequest | ChatRequest


class ChatFields(msgspec.Struct):
    """The fields that accompany OpenAI-style messages, in Python and in JSON alike."""

    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: Mapping[Any, Any] | None = None
    reasoning_effort: str | None = None


def read_chat_request(
    messages: object, fields: ChatFields, params: SamplingParams, n: int = 1
) -> ChatRequest:
    """Builds a request from OpenAI-style messages and tools."""
    _check_counts(messages)
    variables = dict(fields.chat_template_kwargs or {})
    with in_field("chat_template_kwargs"):
        schema_text("chat_template_kwargs", variables)  # it has a schema's limits
    if fields.reasoning_effort:
        variables["reasoning_effort"] = fields.reasoning_effort
    options = PromptOptions(
        add_generation_prompt=fields.add_generation_prompt,
        add_special_tokens=fields.add_special_tokens,
        chat_template_kwargs=variables,
    )
    tool_use = read_tool_use(fields.tools or [], fields.tool_choice, fields.parallel_tool_calls)
    conversation = read_messages(messages, fields.continue_final_message)
    return ChatRequest(conversation, params, n, tool_use, options)


@in_field("messages")
def _check_counts(messages: object) -> None:
    """Counts the messages and their parts before any is read. `read_messages` checks their form."""
    if not isinstance(messages, list | tuple):
        return
    if len(messages) > MAX_MESSAGES:
        raise prompt_too_long(
            f"it has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}"
        )
    if sum(map(len, _lists(messages, "tool_calls"))) > MAX_CALLS:
        raise prompt_too_long(f"its messages have more than {MAX_CALLS:,} tool calls")
    level, parts = _lists(messages, "content"), 0
    while level:
        parts += sum(map(len, level))
        if parts > MAX_PARTS:
            raise prompt_too_long(f"its messages have more than {MAX_PARTS:,} parts")
        level = _lists((part for content in level for part in content), "thinking")


def _lists(objects: Iterable[object], key: str) -> list[Sequence[object]]:
    """Returns the value of `key` in each object where that is a list."""
    values = (each.get(key) for each in objects if isinstance(each, Mapping))
    return [value for value in values if isinstance(value, list | tuple)]
