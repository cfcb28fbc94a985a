"""Opens the tokenizer that an engine folder holds."""

from pathlib import Path

from mbuild_runtime.tokenizer.base import BaseTokenizer
from mbuild_runtime.tokenizer.template import read_template

TEKKEN = "tekken.json"
HUGGING_FACE = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
"""One of Mistral's has its version after this name, as in "tokenizer.model.v3"."""
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "template.json"


def open_tokenizer(folder: Path) -> BaseTokenizer | None:
    template = read_template(folder / TEMPLATE)
    # Imported on demand, since an engine needs only one kind's libraries.
    if (folder / TEKKEN).exists():
        from mbuild_runtime.tokenizer.tekken import TekkenTokenizer

        return TekkenTokenizer(folder / TEKKEN, template)
    if (folder / HUGGING_FACE).exists():
        from mbuild_runtime.tokenizer.hugging_face import HuggingFaceTokenizer

        return HuggingFaceTokenizer(folder / HUGGING_FACE, template)
    if path := next(folder.glob(f"{SENTENCEPIECE}*"), None):
        from mbuild_runtime.tokenizer.sentence_piece import SentencePieceTokenizer

        return SentencePieceTokenizer(path, folder / ADDED_TOKENS, template)
    return None
