"""Recognizes Mistral's SentencePiece tokenizers, whose version is only in their file's name."""

import importlib.metadata
import re
from pathlib import Path
from typing import Any

from mbuild_runtime.tokenizer.choose import SENTENCEPIECE

_VERSIONED = re.compile(r".+\.model\.v(\d+)(m\d+)?")
_SIZES = (32000, 32768)
_DATA = "mistral_common/data"
_FIRST_BYTE = "<0x00>"
"""In Mistral's vocabularies, this piece follows the control tokens."""


def versioned_model(folder: Path) -> Path | None:
    """Returns the file of the latest version, among those named like tokenizer.model.v3."""
    found = filter(None, (_VERSIONED.fullmatch(path.name) for path in folder.iterdir()))
    latest = max(found, key=lambda name: (int(name[1]), name[0]), default=None)
    return folder / latest[0] if latest else None


def read_pieces(path: Path) -> list[str]:
    import sentencepiece  # only a checkpoint with such a tokenizer needs it

    model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    return [model.id_to_piece(token) for token in range(len(model))]


def versioned_name(pieces: list[str], template: str) -> str | None:
    """Returns a name such as tokenizer.model.v3, or None if the vocabulary is not Mistral's."""
    if "[SYSTEM_PROMPT]" in pieces and "[TOOL_CONTENT]" in pieces:
        return f"{SENTENCEPIECE}.v7"
    if "[INST]" in pieces and "[TOOL_CALLS]" in pieces:
        # v2 and v3 have the same tokens, but only v3 gives a tool's result the id of its call.
        is_v2 = "[TOOL_RESULTS]" in template and "call_id" not in template
        return f"{SENTENCEPIECE}.v{2 if is_v2 else 3}"
    is_v1 = len(pieces) == _SIZES[0] and pieces in map(read_pieces, _published_models())
    return f"{SENTENCEPIECE}.v1" if is_v1 else None


def converted_from(tokenizer: dict[str, Any], template: str) -> Path | None:
    """Returns the file of mistral-common's that a tokenizer.json was converted from, if any."""
    vocabulary = tokenizer["model"]["vocab"]
    if not isinstance(vocabulary, dict) or len(vocabulary) not in _SIZES:
        return None
    ours = {token: piece for piece, token in vocabulary.items()}
    ours |= {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}
    renamed_counts = {}
    for path in _published_models():
        theirs = read_pieces(path)
        renamed = {t: piece for t, piece in ours.items() if theirs[t : t + 1] != [piece]}
        # Conversions name the spare control tokens differently, which matters only if one is used.
        spare = range(theirs.index(_FIRST_BYTE))
        if all(token in spare and piece not in template for token, piece in renamed.items()):
            renamed_counts[path] = len(renamed)
    return min(renamed_counts, key=renamed_counts.__getitem__, default=None)


def _published_models() -> list[Path]:
    """Lists the SentencePiece files in mistral-common, without importing it."""
    try:
        data = Path(str(importlib.metadata.distribution("mistral-common").locate_file(_DATA)))
    except importlib.metadata.PackageNotFoundError:
        return []
    return sorted(data.glob("*.model.v*"))
