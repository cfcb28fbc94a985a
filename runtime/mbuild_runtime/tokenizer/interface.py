"""What the engine needs of a tokenizer, and which one a folder holds."""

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
        """A whole prompt, with the start token if the model has one."""

    def encode_literal(self, text: str) -> list[int]:
        """With no control token at all."""

    def encode_chat(
        self, messages: list[Message], tools: list[Tool], names: Mapping[str, str]
    ) -> list[int]:
        """A conversation, ready for the reply. No message's text becomes a control token.

        `names` has the name that the model is shown for each tool. An image is one [IMG].
        """

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text: nothing, for a control token."""
