"""The fields of OpenAI's request bodies, with vLLM's and Mistral's extensions.

A body is one flat object. Each struct declares a group of its fields, so that the two HTTP routes
and the Triton model can each read the groups that they support.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

MAX_CHOICES, MAX_TOP_LOGPROBS = 128, 20
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]


class SamplingFields(Struct):
    """Fields that go to `SamplingParams`, which has their defaults and checks their ranges."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[Any, Any] | None = None
    seed: int | None = None
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | Literal[""] | None = None
    ignore_eos: bool | None = None


class StructuredOutputFields(Struct):
    """OpenAI's field for structured output, and vLLM's two spellings. At most one may be set."""

    response_format: Mapping[Any, Any] | None = None
    structured_outputs: Mapping[Any, Any] = {}
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None


class ChoiceFields(Struct):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: Any = None


class ResponseFields(Struct):
    """Fields that shape the HTTP response, and do not change what is generated."""

    stream: bool = False
    stream_options: Mapping[Any, Any] = {}
    return_token_ids: bool = False
    include_reasoning: bool = True


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChatCompletionFields(Struct):
    """Fields that only /v1/chat/completions has, besides those of `ChatFields`."""

    messages: list[Any] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


class TextCompletionFields(Struct):
    """Fields that only /v1/completions has."""

    prompt: Any = None
    """A string or token ids, or a list of those."""
    logprobs: TopLogprobs | None = None
    echo: bool = False


ALIASES = {"max_completion_tokens": "max_tokens", "random_seed": "seed"}

IGNORED = {"user", "metadata", "safety_identifier", "service_tier", "prompt_cache_key"}
"""Fields that only label a request. They are accepted, and have no effect."""

IGNORED_WITH_WARNING = {
    "prediction",
    "prompt_cache_retention",
    "reasoning_effort",
    "store",
    "verbosity",
}
"""Hints that agents send to every model. The reply is correct without them."""

DEFAULT_ONLY: dict[str, object] = {
    "min_tokens": 0,
    "length_penalty": 1,
    "modalities": ["text"],
    "add_generation_prompt": True,
    "separate_reasoning": True,
    "skip_special_tokens": True,
    "stream_reasoning": True,
}
"""Other servers' fields, which routers and SDKs always send. Only the default is accepted."""
