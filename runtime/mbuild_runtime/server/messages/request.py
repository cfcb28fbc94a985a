"""Translates the body of /v1/messages into a typed request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mbuild_runtime.errors import in_field
from mbuild_runtime.openai.fields import UNSUPPORTED
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.openai.translate import sampling_params
from mbuild_runtime.protocol.requests import ChatRequest
from mbuild_runtime.protocol.sampling_params import checked_texts
from mbuild_runtime.server.blocks.conversation import Object, read_fields
from mbuild_runtime.server.blocks.request import prompt_options
from mbuild_runtime.server.messages.content import read_conversation
from mbuild_runtime.server.messages.tools import Toolbox
from mbuild_runtime.tokenizer.interface import Tokenizer

_UNSUPPORTED = UNSUPPORTED | {
    "container": "the server runs no code",
    "mcp_servers": "the server connects to no MCP server, so send its tools in tools",
    "thread": "the server stores nothing, so send the whole conversation in messages",
    "compaction": "the server does not summarize a conversation",
}


class _Fields(Struct):
    messages: list[Any] = []
    system: str | list[Any] = ""
    tools: list[Any] = []
    tool_choice: Mapping[Any, Any] = {}
    stop_sequences: list[Any] = []
    thinking: Mapping[Any, Any] = {}
    output_config: Mapping[Any, Any] = {}
    output_format: Mapping[Any, Any] = {}
    """The older place of `output_config.format`."""
    stream: bool = False


class _Labels(Struct):
    """Fields that concern only Anthropic's caches and routing, and so have no effect here."""

    cache_control: Any = None
    inference_geo: Any = None
    speed: Any = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "adaptive"
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str = ""


class _OutputConfig(Struct):
    format: Mapping[Any, Any] = {}
    effort: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Mapping[Any, Any]


@dataclass(frozen=True, kw_only=True)
class MessagesRequest:
    chat: ChatRequest
    stream: bool
    hides_thinking: bool


def read_request(body: RequestBody, tokenizer: Tokenizer | None) -> MessagesRequest:
    fields = body.read(_Fields)
    body.read(_Labels)
    with in_field("thinking"):
        thinking = read_fields(_Thinking, fields.thinking, "thinking", "thinking")
    budget = 0 if thinking.type == "disabled" else thinking.budget_tokens
    if budget is not None and tokenizer and tokenizer.can_think:  # a budget costs a mask a token
        body.set_default("thinking_token_budget", budget)
    with in_field("output_config"):
        config = read_fields(_OutputConfig, fields.output_config, "output_config", "output_config")
    _put_format(body, "output_config.format", config.format)
    _put_format(body, "output_format", fields.output_format)
    if stops := checked_texts("stop_sequences", fields.stop_sequences, like="stop"):
        body.put("stop", list(stops), spelling="stop_sequences")
    effort, default_effort = config.effort, None
    if fields.thinking and tokenizer and tokenizer.reasoning_efforts:
        # Such a model thinks only if its prompt says so. Anthropic's default effort is high.
        effort, default_effort = "none" if budget == 0 else effort, "high"
    params = sampling_params(body, None, None, 1)
    options = prompt_options(body, effort, default_effort)
    body.set_spelling("reasoning_effort", "output_config")
    body.check_unread(_UNSUPPORTED)
    body.set_spelling("prompt", "messages")

    tools = Toolbox(fields.tools)
    messages = read_conversation(fields.system, fields.messages, tools)
    chat = ChatRequest(messages, params, tool_use=tools.use(fields.tool_choice), options=options)
    hides_thinking = thinking.display == "omitted"
    return MessagesRequest(chat=chat, stream=fields.stream, hides_thinking=hides_thinking)


def _put_format(body: RequestBody, path: str, form: Object) -> None:
    if form:
        with in_field(path.partition(".")[0]):
            body.put("guided_json", read_fields(_Format, form, path, path).schema, spelling=path)
