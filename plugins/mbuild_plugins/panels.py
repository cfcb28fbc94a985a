"""The layout in which weight matrices are stored, which `Panels` in csrc/ops/panels.h reads.

A panel holds 16 outputs, with their inputs interleaved in pairs, so that one SIMD load gets a pair
of inputs for every output.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

LAYOUT = "panels16"
WIDTH = 16
"""The number of outputs in one panel."""
INPUT_MULTIPLE = 4
"""A matrix's inputs are padded with zeros to a multiple of this."""


def packed_shape(outputs: int, inputs: int) -> tuple[int, int, int, int]:
    padded_inputs = -(-inputs // INPUT_MULTIPLE) * INPUT_MULTIPLE
    return (-(-outputs // WIDTH), padded_inputs // 2, WIDTH, 2)


def pack(weight: "Tensor") -> "Tensor":
    """Packs a matrix [outputs, inputs] as zero-padded [outputs / 16, inputs / 2, 16, 2]."""
    import torch  # imported on demand, because the runtime must start without it

    outputs, inputs = weight.shape
    panels, pairs, _, _ = packed_shape(outputs, inputs)
    padded = weight.new_zeros(panels * WIDTH, pairs * 2)
    padded[:outputs, :inputs] = weight
    # Moving each pair as one integer is several times faster than moving its elements.
    words = padded.view(torch.int32 if weight.element_size() == 2 else torch.int16)
    transposed = words.view(panels, WIDTH, pairs).transpose(1, 2).contiguous()
    return transposed.view(weight.dtype).view(panels, pairs, WIDTH, 2)
