"""The layouts in which matrices are stored, which `Panels` in csrc/ops/panels.h reads.

A panel holds 16 outputs. Their columns are interleaved in short runs, so that one SIMD load gets a
run of every output.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

LAYOUT = "panels16"
WIDTH = 16
"""The number of outputs in one panel."""
INPUT_MULTIPLE = 4
"""A BF16 or FP8 matrix's inputs are padded with zeros to a multiple of this."""


@dataclass(frozen=True)
class Layout:
    run: int
    """How many neighbouring columns of one output lie together."""
    column_multiple: int
    """The columns are padded with zeros to a multiple of this."""


PAIRS = Layout(2, INPUT_MULTIPLE)
"""BF16 and FP8 weights."""
BYTE_CODES, NIBBLE_CODES = Layout(4, 32), Layout(4, 16)
"""Integer and 4-bit weights. A run feeds one lane of a dot product, and 32 inputs are a block."""
SCALES = Layout(1, 1)
"""The scales and zero points of groups."""


def packed_shape(outputs: int, columns: int, layout: Layout = PAIRS) -> tuple[int, int, int, int]:
    padded_columns = -(-columns // layout.column_multiple) * layout.column_multiple
    return (-(-outputs // WIDTH), padded_columns // layout.run, WIDTH, layout.run)


def pack(matrix: "Tensor", layout: Layout = PAIRS) -> "Tensor":
    """Packs [outputs, columns] as zero-padded [outputs / 16, columns / run, 16, run]."""
    import torch  # imported on demand, because the runtime must start without it

    outputs, columns = matrix.shape
    shape = panels, runs, _, _ = packed_shape(outputs, columns, layout)
    padded = matrix.new_zeros(panels * WIDTH, runs * layout.run)
    padded[:outputs, :columns] = matrix
    # Moving each run as one integer is several times faster than moving its elements.
    word = {1: torch.int8, 2: torch.int16, 4: torch.int32}[layout.run * matrix.element_size()]
    transposed = padded.view(word).view(panels, WIDTH, runs).transpose(1, 2)
    return transposed.flatten().view(matrix.dtype).view(shape)
