"""The interface that every tokenizer gives the engine."""

from collections.abc import Mapping
from typing import Protocol

from mbuild_runtime.images.placement import ImageTokens
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.prompt_options import DEFAULT_OPTIONS, PromptOptions
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.call_tags import CallTags
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat


class Tokenizer(Protocol):
    has_chat: bool
    has_fim: bool
    """Whether the model has Mistral's tokens for fill-in-the-middle."""
    call_format: ToolCallFormat | None
    call_tags: CallTags | None
    """Set if calls are written in <tool_call> tags. `call_format` then marks only reasoning."""
    can_think: bool
    """Whether a reply may have a [THINK] block."""
    reasoning_efforts: tuple[str, ...] | None
    """The efforts that a prompt can state. It is empty if any will do, and None if none will."""
    image_tokens: ImageTokens | None
    adds_leading_space: bool
    """Whether a text's first token has a space that is no part of the text, as in SentencePiece."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a raw prompt, in which the name of a control token is that token.

        `add_special_tokens` adds the model's start token, unless the text begins with it.
        """

    def encode_literal(self, text: str) -> list[int]:
        """Encodes plain text. The result has no control token, even if the text names one."""

    def spell(self, text: str) -> list[int]:
        """Encodes a text with one token for each byte."""

    def encode_fim(self, prefix: str, suffix: str) -> list[int]:
        """Encodes the plain text on each side of a gap. It needs `has_fim`."""

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions = DEFAULT_OPTIONS,
    ) -> list[int]:
        """Encodes a conversation, ready for the reply. No message's text becomes a control token.

        `names` maps each tool's name to the one that the model sees. Each image becomes one [IMG].
        """

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to the text. A control token adds none."""

    def token_name(self, token: int) -> str:
        """Returns a token as its vocabulary spells it, such as "▁word" or "[INST]"."""

    def control_text(self, token: int) -> str:
        """Returns a control token's name, such as "[INST]", or "" for any other token."""

    def warm_up(self) -> None:
        """Loads what encoding needs, so that no request waits for it."""
