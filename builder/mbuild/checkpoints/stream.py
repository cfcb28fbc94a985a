"""Turns a checkpoint's tensors into the engine's weights, a slab of rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mbuild.checkpoints.inventory import StoredModule
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

_SLAB_ELEMENTS = 2**22


def stream_module(
    module: StoredModule, *, quantize_to: WeightFormat | None, interleaved_head_dim: int | None
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name of one of the module's tensors, with that tensor's next rows.

    `interleaved_head_dim` is set for a Q or K whose RoPE pairs adjacent channels. Its heads are
    reordered so that RoPE pairs their two halves.
    """
    weight, head_dim = module.tensors["weight"], interleaved_head_dim
    if len(weight.shape) == 1:  # a norm
        yield "weight", _read(weight).float()
        return

    for name, stored in module.tensors.items():
        declared = module.format.tensors[name]
        if declared.axes == ("projections",):
            yield name, _positive(stored)
        elif declared.axes == ("outputs",):
            values = _read(stored).flatten().expand(weight.shape[0])
            yield name, _deinterleave(values, head_dim).to(to_torch(declared.dtype))
        else:
            for slab in _slabs(stored, head_dim):
                if module.format is BF16 and quantize_to and quantize_to.quantize:
                    yield from quantize_to.quantize(slab).items()
                else:
                    yield name, slab.to(to_torch(declared.dtype))
    if module.bias:
        yield "bias", _deinterleave(_read(module.bias).float(), head_dim)


def _slabs(stored: StoredTensor, head_dim: int | None) -> Iterator[Tensor]:
    rows, columns = stored.shape
    multiple = head_dim or 16
    slab_rows = max(1, _SLAB_ELEMENTS // columns // multiple) * multiple
    for first in range(0, rows, slab_rows):
        yield _deinterleave(_read(stored, first, min(slab_rows, rows - first)), head_dim)


def _positive(stored: StoredTensor) -> Tensor:
    scale = _read(stored).float().flatten()
    if scale <= 0:
        raise MbuildError(f"the scale {stored.name} is not positive")
    return scale


def _read(stored: StoredTensor, first: int = 0, rows: int | None = None) -> Tensor:
    data = torch.from_numpy(stored.read(first, rows))
    values = data.view(to_torch(stored.dtype)).view(-1, *stored.shape[1:])
    if stored.dtype == "F8_E4M3":  # torch cannot reduce this type
        finite = bool((data & 0x7F).max() < 0x7F)
    else:
        finite = all(extreme.isfinite() for extreme in values.aminmax())
    if not finite:
        raise MbuildError(f"the tensor {stored.name} in {stored.path} holds NaN or infinity")
    return values


def _deinterleave(rows: Tensor, head_dim: int | None) -> Tensor:
    if head_dim is None:
        return rows
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
