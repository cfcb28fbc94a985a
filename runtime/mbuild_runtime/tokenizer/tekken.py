"""Tekken, which is Mistral's own tokenizer."""

import base64
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mbuild_runtime.images.placement import ImageTokens
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat
from mbuild_runtime.utils.json_file import read_json_object

if TYPE_CHECKING:
    from mbuild_runtime.tokenizer.mistral_prompt import MistralPrompts

_IMAGE_NAMES = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
# These ids apply to an old tekken.json that lists no control tokens.
_OLD_IDS = {"[TOOL_CALLS]": 9, "[IMG]": 10, "[IMG_BREAK]": 12, "[IMG_END]": 13}


class TekkenTokenizer:
    """Decodes from the file alone, so that prompts given as ids never wait for mistral-common."""

    has_chat = True

    def __init__(self, path: Path) -> None:
        self._path = path
        content = read_json_object(path)
        config = content["config"]
        controls = config["default_num_special_tokens"]
        ranks = content["vocab"][: config["default_vocab_size"] - controls]
        self._base64: list[str] = [""] * controls + [rank["token_bytes"] for rank in ranks]

        ids = {token["token_str"]: token["rank"] for token in content.get("special_tokens") or ()}
        ids = ids or _OLD_IDS
        images = [ids[name] for name in _IMAGE_NAMES if name in ids]
        self.image_tokens = ImageTokens(*images) if len(images) == len(_IMAGE_NAMES) else None
        version = int(config["version"].removeprefix("v"))
        self.call_format: ToolCallFormat | None = ToolCallFormat(
            calls=ids["[TOOL_CALLS]"],
            arguments=ids["[ARGS]"] if version >= 11 else None,
            call_id=ids["[CALL_ID]"] if version == 11 else None,
            think=ids.get("[THINK]") if version >= 13 else None,
            end_think=ids.get("[/THINK]") if version >= 13 else None,
        )
        self._has_reasoning = self.call_format.think is not None

    @cached_property
    def _prompts(self) -> "MistralPrompts":
        from mbuild_runtime.tokenizer.mistral_prompt import MistralPrompts

        return MistralPrompts(self._path, has_reasoning=self._has_reasoning)

    def encode(self, text: str) -> list[int]:
        return self._prompts.encode(text, start=True)

    def encode_literal(self, text: str) -> list[int]:
        return self._prompts.encode(text, start=False)

    def encode_chat(
        self, messages: list[Message], tools: list[Tool], names: Mapping[str, str]
    ) -> list[int]:
        return self._prompts.encode_chat(messages, tools, names)

    def token_bytes(self, token: int) -> bytes:
        return base64.b64decode(self._base64[token]) if token < len(self._base64) else b""
