"""The interface that every tokenizer gives the engine."""

from collections.abc import Mapping
from typing import Protocol

from mbuild_runtime.images.placement import ImageTokens
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat


class Tokenizer(Protocol):
    has_chat: bool
    call_format: ToolCallFormat | None
    image_tokens: ImageTokens | None

    def encode(self, text: str) -> list[int]:
        """Encodes a whole prompt, with the start token if the model has one."""

    def encode_literal(self, text: str) -> list[int]:
        """Encodes plain text. The result has no control token, even if the text names one."""

    def encode_chat(
        self, messages: list[Message], tools: list[Tool], names: Mapping[str, str]
    ) -> list[int]:
        """Encodes a conversation, ready for the reply. No message's text becomes a control token.

        `names` maps each tool's name to the one that the model sees. Each image becomes one [IMG].
        """

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to the text. A control token adds none."""
