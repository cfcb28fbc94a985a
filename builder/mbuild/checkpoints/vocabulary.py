"""Checks that a draft model's token ids mean the same as the main model's."""

import tempfile
from pathlib import Path

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.tokenizer import read_vocabulary
from mbuild_runtime.errors import MbuildError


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
    vocabulary = read_vocabulary(checkpoint.location.folder, template="", chosen=False)
    if vocabulary is None:
        return []
    with tempfile.TemporaryDirectory() as work:
        tokenizer = vocabulary.write(Path(work, "tokenizer"))
    return [tokenizer.token_bytes(token) for token in range(checkpoint.spec.vocab_size)]
