"""Tekken, which is the tokenizer of Mistral's models since NeMo."""

import base64
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mbuild_runtime.errors import InputError
from mbuild_runtime.tokenizer.base import BaseTokenizer, MistralFile
from mbuild_runtime.tokenizer.control_tokens import ControlTokens
from mbuild_runtime.tokenizer.template import ChatTemplate
from mbuild_runtime.utils.json_file import read_json_object

if TYPE_CHECKING:
    import tiktoken

# mistral-common gives these to an old tekken.json that lists no control tokens.
_OLD_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


class TekkenTokenizer(BaseTokenizer):
    """Reads the file itself, so that only conversations wait for mistral-common."""

    def __init__(self, path: Path, template: ChatTemplate | None = None) -> None:
        content = read_json_object(path)
        config = content["config"]
        self._pattern: str = config["pattern"]
        self._first_text: int = config["default_num_special_tokens"]
        ranks = content["vocab"][: config["default_vocab_size"] - self._first_text]
        self._base64: list[str] = [""] * self._first_text + [rank["token_bytes"] for rank in ranks]

        ids = {token["token_str"]: token["rank"] for token in content.get("special_tokens") or ()}
        ids = ids or {name: token for token, name in enumerate(_OLD_CONTROLS.split())}
        ids |= {f"<SPECIAL_{token}>": token for token in range(len(ids), self._first_text)}
        effort = (content.get("model_settings_builder") or {}).get("reasoning_effort") or {}
        version = int(config["version"].removeprefix("v"))
        mistral = MistralFile(path, version, tuple(effort.get("values", ())) or None)
        super().__init__(ControlTokens(ids), len(self._base64), ids["<s>"], mistral, template)

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        ids = {self.token_bytes(token): token for token in range(self._first_text, self._size)}
        return tiktoken.Encoding(
            "tekken", pat_str=self._pattern, mergeable_ranks=ids, special_tokens={}
        )

    def _encode_text(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(text)
        except ValueError as error:  # the regex fails on a very long run of one character
            raise InputError(f"the prompt cannot be tokenized: {error}") from None

    def encode_literal(self, text: str) -> list[int]:
        return self._encode_text(text)  # Tekken never changes a text, so this needs no check

    def token_bytes(self, token: int) -> bytes:
        return base64.b64decode(self._base64[token]) if token < self._size else b""
