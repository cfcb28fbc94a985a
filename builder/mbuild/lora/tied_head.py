"""Decides what an adapter does to a head that shares the embedding's weight.

In training, LoRA or a copy on one of the two leaves the other as it was. So the head stays tied
only if both end up equal, although peft's merge_and_unload would add the update to both.
"""

from dataclasses import replace

import torch

from mbuild.checkpoints.layouts import HUGGING_FACE
from mbuild.checkpoints.tensors import read_tensor
from mbuild.lora.edits import EMBEDDING, HEAD, Edit, Projection
from mbuild.lora.merge import lora_factors
from mbuild_runtime.format.tensor_file import StoredTensor

_SLAB_ROWS = 512


def share_tied_edits(edits: dict[Projection, Edit]) -> None:
    """Gives each of the two the other's changes to the weight that they share."""
    embedding = edits.setdefault(EMBEDDING, Edit("embed_tokens", HUGGING_FACE))
    head = edits.setdefault(HEAD, Edit("lm_head", HUGGING_FACE))
    if base := embedding.tensors.get("base") or head.tensors.get("base"):
        embedding.tensors.setdefault("base", base)
        head.tensors.setdefault("base", base)
    if "tokens" in embedding.tensors and head.tensors.keys().isdisjoint(("tokens", "trained")):
        tensors = head.tensors | {"tokens": embedding.tensors["tokens"]}
        edits[HEAD] = replace(head, tensors=tensors, token_indices=embedding.token_indices)


def stays_tied(embedding: Edit, head: Edit) -> bool:
    if "magnitude" in embedding.tensors | head.tensors:
        return False  # DoRA normalizes the head's rows, and the embedding's columns
    if (embedding.scale, embedding.token_indices) != (head.scale, head.token_indices):
        return False
    ours, theirs = (lora_factors(edit, read_tensor) or () for edit in (embedding, head))
    return (
        len(ours) == len(theirs)
        and all(map(torch.equal, ours, theirs))
        and _equal(embedding.tensors.get("tokens"), head.tensors.get("tokens"))
        and _equal(embedding.replacement, head.replacement)
    )


def _equal(one: StoredTensor | None, other: StoredTensor | None) -> bool:
    if one is None or other is None or one is other:
        return one is other
    rows = one.shape[0]
    slabs = ((first, min(_SLAB_ROWS, rows - first)) for first in range(0, rows, _SLAB_ROWS))
    return all(torch.equal(read_tensor(one, *slab), read_tensor(other, *slab)) for slab in slabs)
