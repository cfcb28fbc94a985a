"""Translates OpenAI's request bodies into typed requests."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.openai.fields import (
    ChatCompletionFields,
    ChoiceFields,
    SamplingFields,
    StructuredOutputFields,
    TextCompletionFields,
)
from mbuild_runtime.openai.request_body import RequestBody, parse_json
from mbuild_runtime.protocol.requests import (
    ChatFields,
    ChatRequest,
    CompletionRequest,
    read_chat_request,
)
from mbuild_runtime.protocol.sampling_params import STRUCTURED_OUTPUT_FIELDS, SamplingParams

MAX_PROMPTS = 1024
TEXT_MAX_TOKENS = 16
"""The default `max_tokens` for a plain prompt, as in OpenAI's API and Triton's vLLM backend."""

_VLLM_KINDS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
"""The field of `SamplingParams` for each of vLLM's kinds of structured output."""


def chat_completion_request(body: RequestBody) -> ChatRequest:
    """Translates the body of /v1/chat/completions."""
    fields = body.read(ChatCompletionFields)
    if fields.top_logprobs and not fields.logprobs:
        raise InputError("top_logprobs needs logprobs to be true", field="top_logprobs")
    return chat_request(body, fields.messages, fields.top_logprobs if fields.logprobs else None)


def text_completion_requests(
    body: RequestBody, fields: TextCompletionFields
) -> list[CompletionRequest]:
    """Translates the body of /v1/completions into one request for each of its prompts."""
    if fields.echo and fields.logprobs is not None:
        raise InputError(
            "echo cannot be used with logprobs: a prompt's log-probabilities are not computed",
            field="echo",
        )
    prompt = fields.prompt
    is_batch = prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list)
    prompts = prompt if is_batch else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise InputError(
            f"prompt lists {len(prompts)} prompts, and the limit is {MAX_PROMPTS}", field="prompt"
        )
    params, n = sampling_params(body, TEXT_MAX_TOKENS, fields.logprobs), choice_count(body)
    return [CompletionRequest(prompt, params, n) for prompt in prompts]


def chat_request(body: RequestBody, messages: object, logprobs: int | None) -> ChatRequest:
    """Translates `messages`, with the body's tools and sampling fields."""
    body.set_spelling("prompt", "messages")
    fields = body.read(ChatFields)
    if fields.continue_final_message:
        body.ignore("add_generation_prompt")  # vLLM makes its clients set this to false
    params = sampling_params(body, None, logprobs)
    return read_chat_request(messages, fields, params, choice_count(body))


def choice_count(body: RequestBody) -> int:
    fields = body.read(ChoiceFields)
    if fields.best_of not in (None, 1, fields.n):
        raise InputError("best_of can only be 1, or the same as n", field="best_of")
    return fields.n


def sampling_params(
    body: RequestBody, default_max_tokens: int | None, logprobs: int | None
) -> SamplingParams:
    fields = msgspec.structs.asdict(body.read(SamplingFields))
    values = {name: value for name, value in fields.items() if value is not None}
    values.setdefault("max_tokens", default_max_tokens)
    # JSON's keys are strings. One that is not a token id is left for SamplingParams to reject.
    values["logit_bias"] = {
        int(key) if re.fullmatch(r"[0-9]{1,9}", key) else key: bias
        for key, bias in values.get("logit_bias", {}).items()
    }
    return SamplingParams(**values, **_structured_output(body), logprobs=logprobs)


def _structured_output(body: RequestBody) -> dict[str, Any]:
    """Returns the `SamplingParams` argument for the body's structured output, if it has any."""
    fields = body.read(StructuredOutputFields)
    candidates = [(f"guided_{k}", k, getattr(fields, f"guided_{k}")) for k in _VLLM_KINDS]
    candidates += [("structured_outputs", k, v) for k, v in fields.structured_outputs.items()]
    candidates.append(("response_format", "json", _response_schema(fields.response_format)))
    requested = [(f, k, v) for f, k, v in candidates if v is not None and v is not False]
    if not requested:
        return {}

    field, kind, value = requested[0]
    if kind == "json_object" and value is True:
        kind, value = "json", {"type": "object"}
    if len(requested) > 1 or kind not in _VLLM_KINDS:
        kinds = ", ".join(STRUCTURED_OUTPUT_FIELDS)
        raise InputError(
            f"{field} must be the request's only structured output, and one of {kinds}", field=field
        )
    if kind == "json" and isinstance(value, str):
        with in_field(field):
            value = parse_json(field, value)
    body.set_spelling(_VLLM_KINDS[kind], field)
    return {_VLLM_KINDS[kind]: value}


def _response_schema(response_format: Mapping[str, Any] | None) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InputError(
        "response_format must be of type text or json_object, or of type json_schema with an "
        "object in json_schema.schema",
        field="response_format",
    )
