"""SentencePiece, which is the tokenizer of Mistral 7B, Mixtral, Codestral and the Large models."""

import re
from pathlib import Path

import sentencepiece

from mbuild_runtime.tokenizer.base import BaseTokenizer, MistralFile
from mbuild_runtime.tokenizer.control_tokens import ControlTokens, Pieces
from mbuild_runtime.tokenizer.template import ChatTemplate
from mbuild_runtime.utils.json_file import read_json_object

_VERSION = re.compile(r"\.v(\d+)(m\d+)?")
_SPACE = "\u2581"


class SentencePieceTokenizer(BaseTokenizer):
    """`path` ends with Mistral's version, such as ".v3", if the tokenizer is one of Mistral's.

    `added_tokens`, if it exists, maps the names of a fine-tune's own control tokens to their ids.
    """

    def __init__(self, path: Path, added_tokens: Path, template: ChatTemplate | None) -> None:
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        self._pieces: list[str] = [model.id_to_piece(token) for token in range(len(model))]
        ids = {
            piece: token
            for token, piece in enumerate(self._pieces)
            if model.is_control(token) or model.is_unknown(token)
        }
        ids |= read_json_object(added_tokens) if added_tokens.exists() else {}
        version = _VERSION.fullmatch(path.suffix)
        super().__init__(
            ControlTokens(ids),
            len(self._pieces),
            model.bos_id() if model.bos_id() >= 0 else None,
            MistralFile(path, int(version[1])) if version else None,
            template,
        )
        self._newline = self._encode_start("\n")
        self.adds_leading_space = self.token_bytes(self._encode_start("a")[0]).startswith(b" ")

    def _encode_start(self, text: str) -> list[int]:
        """Encodes the start of a text, before which SentencePiece puts a space."""
        return list(self._model.encode(text))

    def _encode_text(self, text: str) -> list[int]:
        # That space cannot be turned off, so it goes before a newline, which is then dropped.
        tokens, dropped = self._encode_start(f"\n{text}"), len(self._newline)
        return tokens[dropped:] if tokens[:dropped] == self._newline else self._encode_start(text)

    def _encode_pieces(self, pieces: Pieces) -> list[int]:
        if pieces and isinstance(pieces[0], str):
            return self._encode_start(pieces[0]) + super()._encode_pieces(pieces[1:])
        return super()._encode_pieces(pieces)

    def _encode_raw(self, text: str) -> list[int]:
        # In Mistral's prompts a space follows each control token, so "[INST]Hello" and
        # "[INST] Hello" both give what a chat does.
        pieces = self.controls.split(text)
        for i, piece in enumerate(pieces):
            if i > 0 and self._mistral and isinstance(piece, str):
                pieces[i] = f" {piece.removeprefix(' ')}"
        return self._encode_pieces(pieces)

    def token_name(self, token: int) -> str:
        return self._pieces[token] if token < self._size else self.control_text(token)

    def token_bytes(self, token: int) -> bytes:
        if token >= self._size or token in self.controls.names:
            return b""
        piece = self._pieces[token]
        if self._model.is_byte(token):
            return bytes.fromhex(piece[3:5])  # such as <0x0A>
        return piece.replace(_SPACE, " ").encode()
