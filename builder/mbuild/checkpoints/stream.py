"""Turns stored tensors into the decoder's weights, a slab of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mbuild.checkpoints.inventory import FP8, StoredModule
from mbuild.models.blocks import FP8_MAX, SMALLEST_SCALE
from mbuild_plugins.dtypes import to_torch
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

_SLAB_ELEMENTS = 2**22


def stream_module(
    module: StoredModule, *, quantize: bool, neighbour_head_dim: int | None
) -> Iterator[tuple[str, Tensor]]:
    """Pairs of a weight's last name and its next rows.

    `neighbour_head_dim` is set for a Q or K whose heads must be reordered to rotate by halves.
    """
    weight, head = module.weight, neighbour_head_dim
    if len(weight.shape) == 1:
        yield "weight", _read(weight).float()
        return

    rows, columns = weight.shape
    step = max(1, _SLAB_ELEMENTS // columns // (head or 16)) * (head or 16)
    for first in range(0, rows, step):
        slab = _by_halves(_read(weight, first, min(step, rows - first)), head)
        if weight.dtype == FP8:
            yield "weight", slab
        elif quantize:
            scale = (slab.abs().amax(1).float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
            yield "weight", (slab / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(to_torch(FP8))
            yield "scale", scale
        else:
            yield "weight", slab.bfloat16()

    if module.scale:
        yield "scale", _by_halves(_read(module.scale).float().flatten().expand(rows), head)
    if module.input_scale:
        if (input_scale := _read(module.input_scale).float().flatten()) <= 0:
            raise MbuildError(f"the scale {module.input_scale.name} is not positive")
        yield "input_scale", input_scale
    if module.bias:
        yield "bias", _by_halves(_read(module.bias).float(), head)


def _read(stored: StoredTensor, first: int = 0, rows: int | None = None) -> Tensor:
    data = torch.from_numpy(stored.read(first, rows))
    values = data.view(to_torch(stored.dtype)).view(-1, *stored.shape[1:])
    if stored.dtype == FP8:
        finite = bool((data & 0x7F).max() < 0x7F)
    else:
        finite = all(extreme.isfinite() for extreme in values.aminmax())
    if not finite:
        raise MbuildError(f"the tensor {stored.name} in {stored.path} holds NaN or infinity")
    return values


def _by_halves(rows: Tensor, head_dim: int | None) -> Tensor:
    if head_dim is None:
        return rows
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
