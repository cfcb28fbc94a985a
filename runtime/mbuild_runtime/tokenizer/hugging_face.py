"""The tokenizer of a checkpoint that has a tokenizer.json, with its chat template."""

import re
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from mbuild_runtime.images.placement import ImageTokens
from mbuild_runtime.protocol.messages import Message
from mbuild_runtime.protocol.prompt_options import DEFAULT_OPTIONS, PromptOptions
from mbuild_runtime.protocol.tools import Tool
from mbuild_runtime.tokenizer.template import ChatTemplate
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_OF = _byte_level_alphabet()


class HuggingFaceTokenizer:
    call_format: ToolCallFormat | None = None
    image_tokens: ImageTokens | None = None
    adds_leading_space = False

    def __init__(self, path: Path, template: Path) -> None:
        self._path = path
        self._tokenizer = self._load()
        self._template = ChatTemplate(template)
        self.has_chat = self._template.source is not None
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: i for i, token in self._added.items() if token.special}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control_text = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)

    def _load(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_file(str(self._path))
        # Fine-tuning often leaves these in the file, where they would silently cut a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that reads the name of a control token as ordinary text."""
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = _encode(self._tokenizer, text, add_start=add_special_tokens)
        added = _encode(self._tokenizer, "", add_start=add_special_tokens)[:1]
        return tokens[1:] if added and tokens[:2] == added * 2 else tokens

    def encode_literal(self, text: str) -> list[int]:
        tokens = _encode(self._literal, text)
        if b"".join(map(self.token_bytes, tokens)) == text.encode():
            return tokens
        # The tokenizer added a leading space or normalized the text, so use one token per byte.
        return [self._byte_tokens[byte] for byte in text.encode() if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        spelled = ((self.token_bytes(t), t) for t in range(self._tokenizer.get_vocab_size()))
        return {data[0]: token for data, token in spelled if len(data) == 1}

    def encode_chat(
        self,
        messages: list[Message],
        tools: list[Tool],
        names: Mapping[str, str],
        options: PromptOptions = DEFAULT_OPTIONS,
    ) -> list[int]:
        # The names of control tokens in a message are escaped while the template runs, so that
        # any that appear in its output are the template's own.
        mark = f"\ue000{secrets.token_hex(8)}"

        def escape(text: str) -> str:
            return self._control_text.sub(lambda m: f"{mark}{self._controls[m[0]]}\ue000", text)

        turns = [_for_template(message, escape) for message in messages]
        if messages[-1].unfinished:
            turns[-1]["content"] += f"{mark}end"
        variables = _escaped(options.chat_template_kwargs, escape)
        variables["add_generation_prompt"] = options.add_generation_prompt
        prompt = self._template.render(turns, variables).partition(f"{mark}end")[0]
        if mark not in prompt:
            return _encode(self._tokenizer, prompt, options.add_special_tokens)
        tokens = _encode(self._tokenizer, "", options.add_special_tokens)[:1]
        for piece in self._control_text.split(prompt):
            if piece in self._controls:
                tokens.append(self._controls[piece])
            else:
                text = re.sub(
                    rf"{mark}(\d+)\ue000", lambda m: self._added[int(m[1])].content, piece
                )
                tokens += _encode(self._literal, text)
        return tokens

    def token_bytes(self, token: int) -> bytes:
        if added := self._added.get(token):
            return b"" if added.special else str(added.content).encode()
        piece = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            return b"".join(bytes([BYTE_OF[c]]) if c in BYTE_OF else c.encode() for c in piece)
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Other decoders drop the first token's leading space, so decode the token in second place.
        alone, twice = self._tokenizer.decode([token]), self._tokenizer.decode([token, token])
        return str(twice[len(alone) :]).encode()

    def control_text(self, token: int) -> str:
        added = self._added.get(token)
        return str(added.content) if added and added.special else ""


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def _for_template(message: Message, escape: Callable[[str], str]) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": escape("\n".join(message.texts))}
    if message.reasoning:
        turn["reasoning_content"] = escape(message.reasoning)
    if message.call_id:
        turn["tool_call_id"] = message.call_id
    for call in message.calls:
        function = {"name": escape(call.name), "arguments": escape(call.arguments)}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return turn


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_start: bool = False) -> list[int]:
    # Only the batch method releases the GIL. A long prompt would otherwise stall the step loop.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_start)[0].ids)
