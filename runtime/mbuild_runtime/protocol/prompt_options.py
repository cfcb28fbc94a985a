"""The options that change how a conversation becomes a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ReplyForm = Literal["text", "json", "calls"]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The values of `reasoning_effort` in OpenAI's API and in mistral-common, from least to most."""


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """Each field but the last two means what it does in vLLM's chat request."""

    add_generation_prompt: bool = True
    """Whether the prompt ends with the opening of the assistant's turn."""
    add_special_tokens: bool = False
    """Whether the tokenizer adds its start token, besides any that the chat template writes."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """More variables for a Jinja chat template. mistral-common takes only `reasoning_effort`."""
    reply_form: ReplyForm = "text"
    """What the grammar lets an answer be. The encoder sets it, so that the prompt can agree."""
    json_schema: Mapping[str, Any] | None = None
    """The answer's schema. The encoder sets it, since a Tekken v15 prompt may state it."""

    @property
    def reasoning_effort(self) -> Any:
        return self.chat_template_kwargs.get("reasoning_effort")


DEFAULT_OPTIONS = PromptOptions()
