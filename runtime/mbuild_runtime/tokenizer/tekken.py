"""Tekken, which is Mistral's own tokenizer."""

import base64
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mbuild_runtime.images.placement import ImageTokens
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.prompt_options import DEFAULT_OPTIONS, PromptOptions
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.control_tokens import ControlTokens
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat
from mbuild_runtime.utils.json_file import read_json_object

if TYPE_CHECKING:
    from mbuild_runtime.tokenizer.mistral_prompt import MistralPrompts

_IMAGE_NAMES = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")
# mistral-common gives these to an old tekken.json that lists no control tokens.
_OLD_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


class TekkenTokenizer:
    """Decodes from the file alone, so that prompts given as ids never wait for mistral-common."""

    has_chat = True
    adds_leading_space = False

    def __init__(self, path: Path) -> None:
        self._path = path
        content = read_json_object(path)
        config = content["config"]
        controls = config["default_num_special_tokens"]
        ranks = content["vocab"][: config["default_vocab_size"] - controls]
        self._base64: list[str] = [""] * controls + [rank["token_bytes"] for rank in ranks]

        ids = {token["token_str"]: token["rank"] for token in content.get("special_tokens") or ()}
        ids = ids or {name: token for token, name in enumerate(_OLD_CONTROLS.split())}
        ids |= {f"<SPECIAL_{token}>": token for token in range(len(ids), controls)}
        self._controls = ControlTokens(ids)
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

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens, start = self._controls.encode(text, self.encode_literal), self._controls.ids["<s>"]
        return [start, *tokens] if add_special_tokens and tokens[:1] != [start] else tokens

    def encode_literal(self, text: str) -> list[int]:
        return self._prompts.encode(text, start=False)

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions = DEFAULT_OPTIONS,
    ) -> list[int]:
        return self._prompts.encode_chat(messages, tools, names)

    def token_bytes(self, token: int) -> bytes:
        return base64.b64decode(self._base64[token]) if token < len(self._base64) else b""

    def control_text(self, token: int) -> str:
        return self._controls.names.get(token, "")
