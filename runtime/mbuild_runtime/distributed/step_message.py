"""The message that carries a step from rank 0 to the other ranks.

It is one array of 32-bit words. The header has the length of each step array, the length of the
image embeddings, and their number of rows. The arrays and the embeddings follow in that order.
"""

import itertools

import numpy as np

from mbuild_plugins.step_inputs import STEP_INPUTS
from mbuild_runtime import _core
from mbuild_runtime.distributed.channels import Words
from mbuild_runtime.utils.arrays import Floats

_ARRAYS = tuple(name for name, array in STEP_INPUTS.items() if array.from_scheduler)
_HEADER_WORDS = len(_ARRAYS) + 2
_EMPTY: Words = np.empty(0, np.int32)


def encode_step(step: _core.Step, images: Floats | None, *, with_logits: bool) -> Words:
    """Packs a step. Without `with_logits`, the ranks that receive it compute no logits."""
    arrays = {name: np.asarray(getattr(step, name), np.int32) for name in _ARRAYS}
    if not with_logits:
        arrays["sample_rows"] = _EMPTY
    parts = [*arrays.values(), _EMPTY if images is None else images.view(np.int32).ravel()]
    header = [*map(len, parts), step.image_rows]
    return np.concatenate([header, *parts], dtype=np.int32)


def decode_step(message: Words) -> tuple[_core.Step, Floats | None]:
    *lengths, image_rows = message[:_HEADER_WORDS].tolist()
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=_HEADER_WORDS))
    *arrays, images = (message[start:end] for start, end in bounds)
    step = _core.Step(**{name: a.tolist() for name, a in zip(_ARRAYS, arrays, strict=True)})
    return step, images.view(np.float32).reshape(image_rows, -1) if image_rows else None
