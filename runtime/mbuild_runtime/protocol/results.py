"""What an engine gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON that fits the tool's schema, unless the reply ended with "length"."""


@dataclass(frozen=True, kw_only=True)
class ToolCallDelta:
    """A call's first delta has its id and name, and the others its arguments."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, kw_only=True)
class Result:
    prompt_token_ids: list[int]
    token_ids: list[int]
    """Every generated token, the one that stopped it included."""
    text: str
    """Without control tokens or the stop. Empty if the engine has no tokenizer."""
    logprobs: list[dict[int, float]] | None
    """One per token if they were asked for, taken before bias, penalties and temperature."""
    finish_reason: FinishReason
    cached_tokens: int
    """How much of the prompt came from the prefix cache."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """A piece of a stream. The pieces add up to the result, which the last one carries."""

    token_ids: list[int]
    text: str
    logprobs: list[dict[int, float]] | None
    reasoning_content: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)
    result: Result | None = None


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    waiting: int
    running: int
    total_pages: int
    used_pages: int
    """Held by requests. A page that only the prefix cache remembers is free."""
    peak_pages: int
    preemptions: int
    encoded_images: int = 0
    """An image that was found in the cache is not counted."""
