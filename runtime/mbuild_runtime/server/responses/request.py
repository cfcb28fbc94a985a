"""Translates the body of /v1/responses into a typed request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from mbuild_runtime.errors import InputError, in_field, require_at_most
from mbuild_runtime.openai.fields import UNSUPPORTED, TopLogprobs
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.openai.translate import sampling_params
from mbuild_runtime.protocol.json_schema import schema_text
from mbuild_runtime.protocol.prompt_options import EFFORTS
from mbuild_runtime.protocol.requests import ChatRequest
from mbuild_runtime.server.blocks.conversation import Object, read_fields, unsupported_type
from mbuild_runtime.server.blocks.request import prompt_options
from mbuild_runtime.server.dialect import Json
from mbuild_runtime.server.responses.items import NOTHING_IS_STORED, read_input
from mbuild_runtime.server.responses.tools import ClientTool, Toolbox
from mbuild_runtime.utils.log import warn_once

_MAX_INCLUDES = 64
_UNSUPPORTED = {
    "previous_response_id": NOTHING_IS_STORED,
    "conversation": NOTHING_IS_STORED,
    "background": "the server stores nothing, so a response cannot be fetched later",
    "prompt": "the server stores no prompts, so use instructions and input",
    "moderation": "there is no moderation model",
} | UNSUPPORTED


class _Fields(Struct):
    input: str | list[Any] = []
    instructions: str = ""
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Any] = []
    tool_choice: Literal["auto", "none", "required"] | Mapping[Any, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Mapping[Any, Any] = {}
    reasoning: Mapping[Any, Any] = {}
    include: list[Any] = []
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Mapping[Any, Any] = {}
    stream: bool = False


class _Labels(Struct):
    """Fields that concern only storage, billing or hosted tools, and so have no effect here."""

    store: Any = None
    stream_options: Any = None
    max_tool_calls: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None
    client_metadata: Any = None


class _Text(Struct):
    format: Mapping[Any, Any] = {}


class _JsonSchema(Struct):
    schema: Mapping[Any, Any]
    name: str = ""
    description: str | None = None
    strict: bool | None = None


class _Reasoning(Struct):
    effort: Literal[EFFORTS] | None = None  # type: ignore[valid-type]


@dataclass(frozen=True, kw_only=True)
class ResponsesRequest:
    chat: ChatRequest
    stream: bool
    client_tools: Mapping[str, ClientTool]
    packs_reasoning: bool
    """Whether a reasoning item has `encrypted_content`."""
    settings: Json
    """The fields that a response repeats from its request."""


def read_request(body: RequestBody) -> ResponsesRequest:
    fields = body.read(_Fields)
    body.read(_Labels)
    with in_field("reasoning"):
        labels = ("summary", "generate_summary")
        effort = read_fields(_Reasoning, fields.reasoning, "reasoning", "reasoning", labels).effort
    if fields.max_output_tokens:
        body.put("max_tokens", fields.max_output_tokens, spelling="max_output_tokens")
    if fields.truncation == "auto":
        warn_once("truncation 'auto' is ignored: a prompt that is past the context is refused")
    with in_field("include"):
        require_at_most("include", fields.include, _MAX_INCLUDES)
    has_logprobs = fields.top_logprobs or "message.output_text.logprobs" in fields.include
    text_format = _read_format(body, fields.text)
    params = sampling_params(body, None, fields.top_logprobs if has_logprobs else None, 1)
    options = prompt_options(body, effort)
    body.check_unread(_UNSUPPORTED)
    for name in ("prompt", "messages"):
        body.set_spelling(name, "input")

    toolbox = Toolbox()
    with in_field("tools"):
        tools = toolbox.add("tools", fields.tools)
    messages = read_input(fields.instructions, fields.input, toolbox)
    use, choice = toolbox.use(fields.tool_choice, fields.parallel_tool_calls)
    settings = {
        "instructions": fields.instructions or None,
        "max_output_tokens": params.max_tokens,
        "metadata": _checked_metadata(fields.metadata),
        "parallel_tool_calls": fields.parallel_tool_calls,
        "reasoning": {"effort": effort, "summary": None},
        "text": {"format": text_format},
        "tool_choice": choice,
        "tools": tools,
        "top_logprobs": fields.top_logprobs,
        "truncation": "disabled",
    }
    return ResponsesRequest(
        chat=ChatRequest(messages, params, tool_use=use, options=options),
        stream=fields.stream,
        client_tools=toolbox.client_tools,
        packs_reasoning="reasoning.encrypted_content" in fields.include,
        settings=settings,
    )


@in_field("text")
def _read_format(body: RequestBody, text: Object) -> Json:
    """Makes `text.format` the body's structured output, and returns it as a response has it."""
    form = read_fields(_Text, text, "text", "text").format
    match form.get("type", None if form else "text"):
        case "text":
            return {"type": "text"}
        case "json_object":
            schema: Object = {"type": "object"}
            echo = {"type": "json_object"}
        case "json_schema":
            fields = read_fields(_JsonSchema, form, "text.format", "text.format")
            schema, echo = fields.schema, {"type": "json_schema", **structs.asdict(fields)}
            schema_text("text.format", echo)
        case _:
            raise unsupported_type("text.format", form, "use text, json_object or json_schema")
    body.put("guided_json", schema, spelling="text.format")
    return echo


@in_field("metadata")
def _checked_metadata(metadata: Object) -> Object:
    schema_text("metadata", metadata)  # it has a schema's limits
    if not all(isinstance(value, str) for value in metadata.values()):
        raise InputError("metadata must map names to strings")
    return metadata
