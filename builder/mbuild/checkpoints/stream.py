"""Turns a checkpoint's tensors into the engine's weights, a slab of rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from mbuild.checkpoints.inventory import StoredModule
from mbuild.checkpoints.packings.base import Rows, StoredWeight
from mbuild.checkpoints.tensors import FLOATS, read_tensor
from mbuild_plugins.weight_formats.bf16 import BF16

_SLAB_ELEMENTS = 2**22

Conversion = Callable[[Tensor], Rows]
"""Given some of a weight's rows as floats, returns those rows of each tensor of a new format."""


@dataclass(frozen=True)
class Rescaling:
    """The powers of two by which a projection's inputs and outputs differ from the checkpoint's."""

    inputs: float = 1.0
    outputs: float = 1.0


def stream_module(
    module: StoredModule,
    convert: Conversion | None,
    interleaved_head_dim: int | None,
    rescaling: Rescaling,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name of one of the module's tensors, with that tensor's next rows.

    `interleaved_head_dim` is set for a Q or K whose RoPE pairs adjacent channels. Its heads are
    reordered so that RoPE pairs their two halves.
    """
    weight, head_dim = module.weight, interleaved_head_dim
    if not weight.inputs:  # a norm
        yield "weight", weight.dequantized(0, weight.outputs).float()
        return

    gain = rescaling.outputs / rescaling.inputs
    if convert or module.engine_format is BF16:
        for slab in map(weight.dequantize, _slabs(weight, head_dim)):
            rows = slab if gain == 1 else slab.float() * gain
            if convert:
                yield from convert(rows).items()
            else:
                yield "weight", rows.bfloat16()
    else:
        yield from _as_stored(weight, head_dim, gain)
        for name, input_scale in weight.constants().items():
            yield name, input_scale * rescaling.inputs
    if module.bias:
        yield "bias", _deinterleave(read_tensor(module.bias).float(), head_dim) * rescaling.outputs


def _as_stored(
    weight: StoredWeight, head_dim: int | None, gain: float
) -> Iterator[tuple[str, Tensor]]:
    """Yields a quantized weight's tensors. A gain goes into a scale, and never the codes."""
    tensors = weight.format.tensors
    floats = (name for name, tensor in tensors.items() if tensor.dtype in FLOATS)
    scaled = "output_scale" if "output_scale" in tensors else next(floats)
    for slab in _slabs(weight, head_dim):
        for name, rows in slab.items():
            yield name, rows * gain if name == scaled else rows


def _slabs(weight: StoredWeight, head_dim: int | None) -> Iterator[Rows]:
    multiple = math.lcm(head_dim or 1, 16)
    slab_rows = max(1, _SLAB_ELEMENTS // weight.inputs // multiple) * multiple
    read_rows = slab_rows * weight.slabs_per_read
    for first in range(0, weight.outputs, read_rows):
        tensors = weight.read(first, count := min(read_rows, weight.outputs - first))
        for start in range(0, count, slab_rows):
            yield {
                name: _deinterleave(rows[start : start + slab_rows], head_dim)
                for name, rows in tensors.items()
            }


def _deinterleave(rows: Tensor, head_dim: int | None) -> Tensor:
    if head_dim is None:
        return rows
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
