"""The results, stream deltas and statistics that an engine returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """The arguments as JSON. They fit the tool's schema, unless the reply ended with "length"."""


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """A piece of a tool call. The first has the id and the name, and the rest the arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, kw_only=True)
class Result:
    """One finished reply."""

    prompt_token_ids: list[int]
    token_ids: list[int]
    """Every generated token, including the one that ended the reply."""
    text: str
    """The text, by default without control tokens or the stop. It is empty with no tokenizer."""
    logprobs: Sequence[dict[int, float]] | None
    """Each position's log-probabilities, if requested, before bias, penalties and temperature."""
    prompt_logprobs: Sequence[dict[int, float] | None] | None = None
    """The same for each token of the prompt. The first entry is None, as nothing predicts it."""
    finish_reason: FinishReason
    stop_reason: str | int | None = None
    """The entry of `stop` or `stop_token_ids` that ended the reply, if one did."""
    cached_tokens: int
    """The number of prompt tokens that came from the prefix cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """A piece of a streamed reply. The deltas add up to the result, which the last one carries."""

    token_ids: list[int]
    text: str
    logprobs: list[dict[int, float]] | None
    reasoning_content: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    prompt_logprobs: Sequence[dict[int, float] | None] | None = None
    """Only the first delta has these."""
    queue_seconds: float | None = None
    """The time from the request's submission to its first step. Only the first delta has it."""
    result: Result | None = None


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    """The state of an engine's queue and KV cache."""

    waiting: int
    running: int
    total_pages: int
    used_pages: int
    """The pages that requests hold. A page that is only in the prefix cache counts as free."""
    peak_pages: int
    preemptions: int
    encoded_images: int = 0
    """The number of images that went through the encoder. Cache hits do not count."""
