"""The CPU kernels' weight layout, which `Panels` in csrc/kernels.h reads."""

import torch
from torch import Tensor

LAYOUT = "panels16"
WIDTH = 16
_QUAD = 4


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int, int]:
    return (-(-outputs // WIDTH), -(-inputs // _QUAD) * _QUAD // 2, WIDTH, 2)


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] to zero-padded [outputs / 16, inputs / 2, 16, 2]."""
    outputs, inputs = weight.shape
    panels, pairs, _, _ = packed_shape(outputs, inputs)
    padded = weight.new_zeros(panels * WIDTH, pairs * 2)
    padded[:outputs, :inputs] = weight
    # Moving each pair as one integer is several times faster than moving its elements.
    words = padded.view(torch.int32 if weight.element_size() == 2 else torch.int16)
    transposed = words.view(panels, WIDTH, pairs).transpose(1, 2).contiguous()
    return transposed.view(weight.dtype).view(panels, pairs, WIDTH, 2)
