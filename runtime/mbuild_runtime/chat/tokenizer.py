"""What the engine needs of a tokenizer, and which one a folder holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from mbuild_runtime.chat.messages import Message
from mbuild_runtime.chat.tools import CallFormat, Tool
from mbuild_runtime.images.placement import ImageTokens

TEKKEN = "tekken.json"
HUGGING_FACE = "tokenizer.json"
TEMPLATE = "template.json"


class Tokenizer(Protocol):
    has_chat: bool
    call_format: CallFormat | None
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


def open_tokenizer(folder: Path) -> Tokenizer | None:
    # Imported on demand, since an engine needs only one kind's libraries.
    if (folder / TEKKEN).exists():
        from mbuild_runtime.chat.tekken import TekkenTokenizer

        return TekkenTokenizer(folder / TEKKEN)
    if (folder / HUGGING_FACE).exists():
        from mbuild_runtime.chat.hugging_face import HuggingFaceTokenizer

        return HuggingFaceTokenizer(folder / HUGGING_FACE, folder / TEMPLATE)
    return None
