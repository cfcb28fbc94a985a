"""Turns a checkpoint's tensors into the engine's weights, a slab of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mbuild.checkpoints.inventory import FLOATS, StoredModule
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

_SLAB_ELEMENTS = 2**22


@dataclass(frozen=True)
class Rescaling:
    """The powers of two by which a projection's inputs and outputs differ from the checkpoint's."""

    inputs: float = 1.0
    outputs: float = 1.0


def stream_module(
    module: StoredModule,
    *,
    quantize_to: WeightFormat | None,
    interleaved_head_dim: int | None,
    rescaling: Rescaling,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name of one of the module's tensors, with that tensor's next rows.

    `interleaved_head_dim` is set for a Q or K whose RoPE pairs adjacent channels. Its heads are
    reordered so that RoPE pairs their two halves.
    """
    weight, head_dim = module.tensors["weight"], interleaved_head_dim
    if len(weight.shape) == 1:  # a norm
        yield "weight", read_tensor(weight).float()
        return

    gain = rescaling.outputs / rescaling.inputs
    if module.engine_format is BF16:
        for slab in _dequantized(module, head_dim):
            rows = slab if gain == 1 else slab.float() * gain
            if quantize_to and quantize_to.quantize:
                yield from quantize_to.quantize(rows).items()
            else:
                yield "weight", rows.bfloat16()
    else:
        yield from _as_stored(module, head_dim, gain, rescaling.inputs)
    if module.bias:
        yield "bias", _deinterleave(read_tensor(module.bias).float(), head_dim) * rescaling.outputs


def _as_stored(
    module: StoredModule, head_dim: int | None, gain: float, input_gain: float
) -> Iterator[tuple[str, Tensor]]:
    """Yields a quantized module's tensors. A gain goes into the scales, and never the codes."""
    for name, stored in module.tensors.items():
        declared = module.format.tensors[name]
        if declared.axes == ("projections",):
            yield name, _positive(stored) * input_gain
            continue
        for slab in _rows_of(module, name, head_dim):
            rows = slab.to(to_torch(declared.dtype))
            yield name, rows * gain if declared.dtype in FLOATS else rows


def _dequantized(module: StoredModule, head_dim: int | None) -> Iterator[Tensor]:
    others = {
        name: torch.cat(list(_rows_of(module, name, head_dim))).float()
        for name in module.tensors
        if name != "weight" and "outputs" in module.format.tensors[name].axes
    }
    first = 0
    for slab in _slabs(module.tensors["weight"], head_dim):
        own = {name: values[first : first + len(slab)] for name, values in others.items()}
        yield slab if module.format is BF16 else module.format.dequantize(slab, **own)
        first += len(slab)


def _rows_of(module: StoredModule, name: str, head_dim: int | None) -> Iterator[Tensor]:
    if module.format.tensors[name].axes == ("outputs",):  # one value may stand for every output
        values = read_tensor(module.tensors[name]).flatten()
        yield _deinterleave(values.expand(module.tensors["weight"].shape[0]), head_dim)
    else:
        yield from _slabs(module.tensors[name], head_dim)


def _slabs(stored: StoredTensor, head_dim: int | None) -> Iterator[Tensor]:
    rows, columns = stored.shape
    multiple = head_dim or 16
    slab_rows = max(1, _SLAB_ELEMENTS // columns // multiple) * multiple
    for first in range(0, rows, slab_rows):
        yield _deinterleave(read_tensor(stored, first, min(slab_rows, rows - first)), head_dim)


def _positive(stored: StoredTensor) -> Tensor:
    scale = read_tensor(stored).float().flatten()
    if scale <= 0:
        raise MbuildError(f"the scale {stored.name} is not positive")
    return scale


def read_tensor(stored: StoredTensor, first: int = 0, rows: int | None = None) -> Tensor:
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
