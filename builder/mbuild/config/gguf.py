"""Recognizes GGUF files and names, which mbuild does not read, and says what to use instead."""

import re
from collections.abc import Iterable
from pathlib import Path

from mbuild_runtime.errors import MbuildError

# llama.cpp and Ollama name a quantization after a colon, as in owner/model:Q4_K_M.
_TAGGED = re.compile(
    r"[^:]+/[^:]+(:(UD-)?([IT]?Q\d|B?F16|F32|(MX|NV)FP4)\w*|GGUF:[\w.-]+)", re.IGNORECASE
)
_CHECKPOINT_INSTEAD = (
    "Use the original safetensors checkpoint that it was made from, with --quantize int4 in place "
    "of a 4-bit GGUF, or --quantize int8 in place of Q8_0"
)
_ADAPTER_INSTEAD = "Use the PEFT adapter that it was made from"


def refuse_gguf(
    model: str, files: Iterable[str] | None = None, *, is_adapter: bool = False
) -> None:
    """Raises if `model` names a GGUF file, or holds GGUF files and no safetensors.

    `files` lists a repository on the hub. Without it, only the name and the disk are looked at.
    """
    path = Path(model).expanduser()
    if files is None and path.is_dir():
        # A large model has a subfolder for each quantization.
        files = (each.name for pattern in ("*", "*/*.gguf") for each in path.glob(pattern))
    if files is not None:
        suffixes = {Path(name).suffix.lower() for name in files}
        is_gguf = ".gguf" in suffixes and ".safetensors" not in suffixes
    elif path.is_file() and path.suffix.lower() != ".gguf":
        with path.open("rb") as file:  # Ollama's files have no suffix
            is_gguf = file.read(4) == b"GGUF"
    else:
        is_gguf = path.suffix.lower() == ".gguf" or bool(_TAGGED.fullmatch(model))
    if is_gguf:
        raise MbuildError(
            f"{model} is in llama.cpp's GGUF format, which mbuild does not read. "
            + (_ADAPTER_INSTEAD if is_adapter else _CHECKPOINT_INSTEAD)
        )
