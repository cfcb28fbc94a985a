"""Opens the tokenizer that an engine folder holds."""

from pathlib import Path

from mbuild_runtime.tokenizer.interface import Tokenizer

TEKKEN = "tekken.json"
HUGGING_FACE = "tokenizer.json"
TEMPLATE = "template.json"


def open_tokenizer(folder: Path) -> Tokenizer | None:
    # Imported on demand, since an engine needs only one kind's libraries.
    if (folder / TEKKEN).exists():
        from mbuild_runtime.tokenizer.tekken import TekkenTokenizer

        return TekkenTokenizer(folder / TEKKEN)
    if (folder / HUGGING_FACE).exists():
        from mbuild_runtime.tokenizer.hugging_face import HuggingFaceTokenizer

        return HuggingFaceTokenizer(folder / HUGGING_FACE, folder / TEMPLATE)
    return None
