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
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[Any, Any] | None = None
    allowed_token_ids: list[Any] | None = None
    bad_words: str | list[Any] | None = None
    thinking_token_budget: int | None = None
    seed: int | None = None
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | Literal[""] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    cache_salt: str | None = None


class StructuredOutputFields(Struct):
    """OpenAI's field for structured output, and vLLM's two spellings. At most one may be set."""

    response_format: Mapping[Any, Any] | None = None
    structured_outputs: Mapping[Any, Any] = {}
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None


class StructuredOutputs(Struct):
    """The object in vLLM's `structured_outputs`."""

    json: Any = None
    regex: Any = None
    choice: Any = None
    grammar: Any = None
    json_object: bool = False
    disable_additional_properties: bool = False
    disable_any_whitespace: bool = False
    """This always holds: a schema's JSON has at most one space, after each comma and colon."""


class ChoiceFields(Struct):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None


class ResponseFields(Struct):
    """Fields that shape the HTTP response, and do not change what is generated."""

    stream: bool = False
    stream_options: Mapping[Any, Any] = {}
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    include_reasoning: bool = True
    echo: bool = False
    request_id: str = ""


class StreamOptions(Struct):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChatCompletionFields(Struct):
    """Fields that only /v1/chat/completions has, besides those of `ChatFields`."""

    messages: list[Any] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prompt_logprobs: TopLogprobs | None = None
    return_prompt_text: bool = False


class TemplateFields(Struct):
    """Fields that vLLM gives to the chat template, as if they were in `chat_template_kwargs`."""

    documents: list[Any] | None = None


class PromptFields(Struct):
    """Fields for a plain prompt."""

    add_special_tokens: bool = True


class TextCompletionFields(Struct):
    """Fields that only /v1/completions has."""

    prompt: Any = None
    """A string or token ids, or a list of those."""
    suffix: str = ""
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None


ALIASES = {
    "max_completion_tokens": "max_tokens",
    "random_seed": "seed",
    "guided_decoding": "structured_outputs",
}
"""Other names for a field."""

LABELS = {
    "metadata",
    "prompt_cache_key",
    "safety_identifier",
    "service_tier",
    "session_id",
    "user",
}
"""Fields that only label a request. They have no effect, and are not logged."""

UNSUPPORTED = {
    "audio": "the reply can only be text",
    "beam_width": "there is no beam search",
    "chat_template": "choose the template with `mbuild compile --chat-template`",
    "function_call": "use tool_choice",
    "functions": "use tools",
    "guardrails": "there is no moderation model",
    "kv_transfer_params": "the KV cache cannot move between servers",
    "logits_processors": "the server runs no code that a request names",
    "logprob_token_ids": "only the likeliest tokens are reported",
    "lora_name": "an engine holds one model",
    "media_io_kwargs": "images are read in one way",
    "mm_processor_kwargs": "images are resized as the model's config says",
    "modalities": "the reply can only be text",
    "prompt_embeds": "a prompt must be text or token ids",
    "prompt_logprobs": "only /v1/completions and /v1/chat/completions report them",
    "repetition_detection": "use max_tokens or a penalty",
    "safe_prompt": "write the safety prompt as a system message",
    "structural_tag": "use tools or a grammar",
    "suffix": "only /v1/completions and /v1/fim/completions fill in the middle",
    "tools": "only a request with messages can have tools",
    "top_prompt_logprobs": "use prompt_logprobs",
    "use_beam_search": "there is no beam search",
    "watermarking": "replies have no watermark",
    "web_search_options": "the server does not search the web",
}
"""Fields that would change the reply, and the reason that each is refused."""

NEUTRAL_VALUES: dict[str, object] = {
    "beam_width": 1,
    "modalities": ["text"],
    "top_prompt_logprobs": 0,
}
"""An unsupported field asks for nothing if it has this value, or is false or empty."""
