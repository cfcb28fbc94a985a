"""Mistral's own tokenizer. mistral-common writes the prompts."""

import base64
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from mbuild_runtime.chat.messages import Message
from mbuild_runtime.errors import InputError
from mbuild_runtime.json_file import read_json_object


class TekkenTokenizer:
    """Decodes from the file alone, so that prompts given as ids never wait for mistral-common."""

    has_chat = True

    def __init__(self, path: Path) -> None:
        self._path = path
        content = read_json_object(path)
        controls = content["config"]["default_num_special_tokens"]
        ranks = content["vocab"][: content["config"]["default_vocab_size"] - controls]
        self._base64: list[str] = [""] * controls + [rank["token_bytes"] for rank in ranks]

    @cached_property
    def _mistral(self) -> Any:
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        return MistralTokenizer.from_file(self._path)

    def encode(self, text: str) -> list[int]:
        return list(self._mistral.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False))

    def encode_chat(self, messages: list[Message]) -> list[int]:
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            request = ChatCompletionRequest.from_openai(cast(Any, messages))
            return list(self._mistral.encode_chat_completion(request).tokens)
        except MistralCommonException as error:
            raise InputError(f"messages cannot be encoded: {error}") from None

    def token_bytes(self, token: int) -> bytes:
        return base64.b64decode(self._base64[token]) if token < len(self._base64) else b""
