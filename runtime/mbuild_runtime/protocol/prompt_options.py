"""The options that change how a conversation becomes a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ReplyForm = Literal["text", "json", "calls"]


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """Each field but the last means what it does in vLLM's chat request."""

    add_generation_prompt: bool = True
    """Whether the prompt ends with the opening of the assistant's turn."""
    add_special_tokens: bool = False
    """Whether the tokenizer adds its start token, besides any that the chat template writes."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """More variables for a Jinja chat template."""
    reply_form: ReplyForm = "text"
    """What the grammar lets an answer be. The encoder sets it, so that the prompt can agree."""


DEFAULT_OPTIONS = PromptOptions()
