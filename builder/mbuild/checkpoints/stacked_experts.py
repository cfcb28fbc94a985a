"""Divides the tensors in which transformers stacks a layer's experts among their projections."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from mbuild.checkpoints.tensors import describe
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

_STACK = re.compile(r"(?P<experts>.*\.experts)\.(?P<stack>gate_up|down)_proj[._]?(?P<suffix>.*)")
_PROJECTIONS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}
_SUFFIXES = {"": "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


@dataclass(frozen=True)
class StackedPart(StoredTensor):
    """One projection's part of a stacked tensor."""


def unstacked(name: str, tensor: StoredTensor, experts: int) -> Iterator[tuple[str, StoredTensor]]:
    """Yields the parts of a stack by their names, or else the tensor itself."""
    if not experts or (found := _STACK.fullmatch(name)) is None:
        yield name, tensor
        return
    projections, suffix = _PROJECTIONS[found["stack"]], found["suffix"]
    # One scale may serve a whole expert, or every expert.
    per_expert = math.prod(tensor.shape) > 1
    rows, *columns = tensor.shape[1:] or (1,)
    parts = len(projections) if rows > 1 else 1
    if per_expert and (tensor.shape[0] != experts or rows % parts):
        raise MbuildError(
            f"{describe(tensor)} has the shape {list(tensor.shape)}, which cannot be divided "
            f"among the {' and '.join(projections)} of {experts} experts"
        )
    part_bytes = tensor.nbytes // (experts * parts) if per_expert else 0
    for expert in range(experts):
        for index, projection in enumerate(projections):
            yield (
                f"{found['experts']}.{expert}.{projection}.{_SUFFIXES.get(suffix, suffix)}",
                StackedPart(
                    tensor.dtype,
                    (rows // parts, *columns),
                    f"{tensor.name}[{expert}]",
                    tensor.path,
                    tensor.offset + (expert * parts + index % parts) * part_bytes,
                ),
            )
