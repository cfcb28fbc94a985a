"""Checks that a draft model's token ids mean the same as the main model's."""

import tempfile
from pathlib import Path

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.tokenizer import copy_tokenizer
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.tokenizer.choose import HUGGING_FACE, TEKKEN, open_tokenizer


def check_same_vocabulary(model: Checkpoint, draft: Checkpoint) -> None:
    problem = f"the draft {draft.source.model} has another vocabulary than {model.source.model}"
    if draft.spec.vocab_size != model.spec.vocab_size:
        raise MbuildError(f"{problem}: {draft.spec.vocab_size} tokens, not {model.spec.vocab_size}")
    for token, (ours, theirs) in enumerate(
        zip(_token_bytes(model), _token_bytes(draft), strict=False)
    ):
        if ours and theirs and ours != theirs:  # control tokens are named freely
            raise MbuildError(f"{problem}: token {token} is {theirs!r}, not {ours!r}")


def _token_bytes(checkpoint: Checkpoint) -> list[bytes]:
    """Returns the bytes of each token, or an empty list if there is no tokenizer."""
    folder = checkpoint.location.folder
    if not any((folder / name).is_file() for name in (TEKKEN, HUGGING_FACE)):
        return []
    with tempfile.TemporaryDirectory() as work:
        copy_tokenizer(folder, Path(work, "tokenizer"))
        tokenizer = open_tokenizer(Path(work, "tokenizer"))
    assert tokenizer is not None
    return [tokenizer.token_bytes(token) for token in range(checkpoint.spec.vocab_size)]
