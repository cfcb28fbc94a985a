"""Gives the references a checkpoint's weights in float32, whatever their formats."""

from collections import defaultdict

import torch
from torch import Tensor

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.models.linear import Linear

_SLAB_ELEMENTS = 2**22


def read_module(
    checkpoint: Checkpoint, module: str, expert: int | None = None
) -> dict[str, Tensor]:
    """Returns a module's tensors, or one expert's rows of them, as an engine would hold them."""
    slabs = defaultdict(list)
    for name, rows in checkpoint.stream(module, expert):
        slabs[name].append(rows)
    return {name: torch.cat(slabs.pop(name)) for name in list(slabs)}


def dequantize_expert(checkpoint: Checkpoint, module: str, stack: Linear, expert: int) -> Tensor:
    assert checkpoint.spec.experts is not None
    projections = len(stack.outputs) // checkpoint.spec.experts.count
    with torch.device("meta"):
        one = Linear(stack.inputs, stack.outputs[:projections], stack.format_name)
    return dequantize(module, one, read_module(checkpoint, module, expert))


def dequantize(module: str, linear: Linear, tensors: dict[str, Tensor]) -> Tensor:
    """Returns the weight of all of the layer's projections. `tensors` is from `read_module`."""
    weight = torch.empty(sum(linear.outputs), linear.inputs)
    slab_rows, projections = max(1, _SLAB_ELEMENTS // linear.inputs), linear.outputs
    sizes = [sum(projections[gemm.projections]) for gemm in linear.gemms]
    for gemm, rows in zip(linear.gemms, torch.split(weight, sizes), strict=True):
        for first in range(0, len(rows), slab_rows):
            span, slab = slice(first, first + slab_rows), {}
            for role, declared in gemm.format.tensors.items():
                tensor = tensors[f"{module}.{gemm.tensor_names[role]}"]
                slab[role] = tensor[span] if "outputs" in declared.axes else tensor
            rows[span] = gemm.format.dequantize(**slab)[:, : linear.inputs]
    return weight
