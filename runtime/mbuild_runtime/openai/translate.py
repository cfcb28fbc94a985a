"""Translates OpenAI's request bodies into typed requests."""

import re
from dataclasses import replace
from typing import Any

import msgspec

from mbuild_runtime.errors import InputError, in_field, require_at_most
from mbuild_runtime.openai.fields import (
    ChatCompletionFields,
    ChoiceFields,
    PromptFields,
    SamplingFields,
    TemplateFields,
    TextCompletionFields,
)
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.openai.structured_output import structured_output
from mbuild_runtime.protocol.requests import (
    ChatFields,
    ChatRequest,
    CompletionRequest,
    read_chat_request,
)
from mbuild_runtime.protocol.sampling_params import MAX_TOKEN_IDS, SamplingParams

MAX_PROMPTS = 1024
MAX_BIASES = 2**21
"""The limit on `logit_bias` entries times choices, because each choice's sampler copies them."""
TEXT_MAX_TOKENS = 16
"""The default `max_tokens` for a plain prompt, as in OpenAI's API and Triton's vLLM backend."""


def chat_completion_request(body: RequestBody, fields: ChatCompletionFields) -> ChatRequest:
    """Translates the body of /v1/chat/completions."""
    if fields.top_logprobs and not fields.logprobs:
        raise InputError("top_logprobs needs logprobs to be true", field="top_logprobs")
    request = chat_request(body, fields.messages, fields.top_logprobs if fields.logprobs else None)
    return replace(request, params=_scoring(request.params, fields.prompt_logprobs))


def text_completion_requests(
    body: RequestBody, fields: TextCompletionFields, *, echo: bool
) -> list[CompletionRequest]:
    """Translates the body of /v1/completions into one request for each of its prompts."""
    prompt = fields.prompt
    is_batch = prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list)
    prompts = prompt if is_batch else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise InputError(
            f"prompt lists {len(prompts)} prompts, and the limit is {MAX_PROMPTS}", field="prompt"
        )
    if echo and fields.suffix:
        raise InputError("echo cannot be used with suffix", field="echo")
    requests = completion_requests(body, prompts, fields.logprobs)
    counts = [fields.prompt_logprobs, fields.logprobs if echo else None]
    params = _scoring(requests[0].params, max((n for n in counts if n is not None), default=None))
    return [replace(each, params=params, suffix=fields.suffix or None) for each in requests]


def _scoring(params: SamplingParams, prompt_logprobs: int | None) -> SamplingParams:
    return params if prompt_logprobs is None else replace(params, prompt_logprobs=prompt_logprobs)


def completion_requests(
    body: RequestBody, prompts: list[Any], logprobs: int | None
) -> list[CompletionRequest]:
    """Translates plain prompts, which share the body's sampling fields."""
    n, fields = choice_count(body), body.read(PromptFields)
    params = sampling_params(body, TEXT_MAX_TOKENS, logprobs, n * len(prompts))
    return [CompletionRequest(prompt, params, n, fields.add_special_tokens) for prompt in prompts]


def chat_request(body: RequestBody, messages: object, logprobs: int | None) -> ChatRequest:
    """Translates `messages`, with the body's tools and sampling fields."""
    body.set_spelling("prompt", "messages")
    n, fields = choice_count(body), body.read(ChatFields)
    variables = msgspec.structs.asdict(body.read(TemplateFields))
    given = {name: value for name, value in variables.items() if value}
    fields.chat_template_kwargs = {**(fields.chat_template_kwargs or {}), **given}
    return read_chat_request(messages, fields, sampling_params(body, None, logprobs, n), n)


def choice_count(body: RequestBody) -> int:
    fields = body.read(ChoiceFields)
    if fields.best_of not in (None, 1, fields.n):
        raise InputError("best_of can only be 1, or the same as n", field="best_of")
    return fields.n


def sampling_params(
    body: RequestBody, default_max_tokens: int | None, logprobs: int | None, choices: int
) -> SamplingParams:
    fields = msgspec.structs.asdict(body.read(SamplingFields))
    values = {name: value for name, value in fields.items() if value is not None}
    for name, unset in (
        ("seed", -1),
        ("thinking_token_budget", -1),
        ("bad_words", ""),
        ("cache_salt", ""),
    ):
        if values.get(name) == unset:
            del values[name]
    values.setdefault("max_tokens", default_max_tokens)
    biases = values.get("logit_bias", {})
    with in_field("logit_bias"):
        name = "logit_bias" if choices == 1 else f"logit_bias, for {choices} choices,"
        require_at_most(name, biases, min(MAX_TOKEN_IDS, MAX_BIASES // choices))
    # JSON's keys are strings. One that is not a token id is left for SamplingParams to reject.
    values["logit_bias"] = {
        int(key) if re.fullmatch(r"[0-9]{1,9}", key) else key: bias for key, bias in biases.items()
    }
    return SamplingParams(**values, **structured_output(body), logprobs=logprobs)
