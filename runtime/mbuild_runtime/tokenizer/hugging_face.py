"""The tokenizer of a checkpoint that has a tokenizer.json."""

import re
from functools import cached_property
from pathlib import Path

import tokenizers

from mbuild_runtime.tokenizer.base import BaseTokenizer
from mbuild_runtime.tokenizer.control_tokens import ControlTokens, Pieces
from mbuild_runtime.tokenizer.template import ChatTemplate

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


BYTE_OF = _byte_level_alphabet()


class HuggingFaceTokenizer(BaseTokenizer):
    def __init__(self, path: Path, template: ChatTemplate | None) -> None:
        self._path = path
        self._tokenizer = self._load()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        ids = {token.content: i for i, token in self._added.items() if token.special}
        empty = self._tokenizer.encode("").ids
        size = self._tokenizer.get_vocab_size()
        super().__init__(ControlTokens(ids), size, empty[0] if empty else None, None, template)
        word = self._tokenizer.encode("a", add_special_tokens=False).ids
        spelled = b"".join(map(self.token_bytes, word))
        self.adds_leading_space = (spelled, self._tokenizer.decode(word)) == (b" a", "a")

    def _load(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_file(str(self._path))
        # Fine-tuning often leaves these in the file, where they would silently cut a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _added_token(self, name: str) -> int | None:
        return next((i for i, token in self._added.items() if token.content == name), None)

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that reads the name of a control token as ordinary text."""
        tokenizer = self._load()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = _encode(self._tokenizer, text, add_special_tokens)
        doubled = add_special_tokens and tokens[:2] == [self._start] * 2
        return tokens[1:] if doubled else tokens

    def _encode_text(self, text: str) -> list[int]:
        return _encode(self._literal, text)

    def _encode_pieces(self, pieces: Pieces) -> list[int]:
        if any(isinstance(piece, str) and self.controls.pattern.search(piece) for piece in pieces):
            return super()._encode_pieces(pieces)
        # Encoded whole, the prompt gets the spaces around control tokens that transformers gives.
        texts = (piece if isinstance(piece, str) else self.control_text(piece) for piece in pieces)
        return _encode(self._tokenizer, "".join(texts))

    def token_name(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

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


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_start: bool = False) -> list[int]:
    # Only the batch method releases the GIL. A long prompt would otherwise stall the step loop.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_start)[0].ids)
