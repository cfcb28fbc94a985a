"""out = x * weight^T, in BF16, W8A16 or W8A8."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import widen


@triton.jit
def gemm(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """The grid is (tiles, splits). Split s sums its share of the inputs into out[s].

    The weight is the left operand. Hopper's and Blackwell's FP8 instructions need 64 rows there,
    but only 16 columns on the right, so a decode step can use them too.
    """
    # Programs that run together share weights, and 8 tiles of rows stay in L2.
    band_tiles = 8 * tl.cdiv(outputs, BLOCK_OUTPUTS)
    band, within = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(8, tl.cdiv(rows, BLOCK_ROWS) - band * 8)
    row = (band * 8 + within % height) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = within // height * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)

    share = tl.cdiv(tl.cdiv(inputs, BLOCK_INPUTS), tl.num_programs(1)) * BLOCK_INPUTS
    first = tl.program_id(1) * share
    depth = tl.arange(0, BLOCK_INPUTS)
    weights = weight + output.to(tl.int64)[:, None] * inputs + depth[None, :]
    xs = x + row.to(tl.int64)[None, :] * inputs + depth[:, None]

    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for start in range(first, tl.minimum(first + share, inputs), BLOCK_INPUTS):
        inside = depth < inputs - start
        left = tl.load(weights + start, (output < outputs)[:, None] & inside[None, :], 0.0)
        right = tl.load(xs + start, (row < rows)[None, :] & inside[:, None], 0.0)
        if x_scale is None:
            sums = tl.dot(widen(left), right.to(tl.bfloat16), sums)
        else:
            # Hopper sums FP8 products in fewer bits than float32's, so add up a block at a time.
            sums = tl.dot(left, right, sums, max_num_imprecise_acc=BLOCK_INPUTS)

    if scale is not None:
        sums *= tl.load(scale + output, output < outputs, 0.0)[:, None]
    if x_scale is not None:
        sums *= tl.load(x_scale + row, row < rows, 0.0)[None, :]
    line = (tl.program_id(1) * rows + row).to(tl.int64)
    tl.store(
        out + line[None, :] * outputs + output[:, None],
        sums.to(out.dtype.element_ty),
        (row < rows)[None, :] & (output < outputs)[:, None],
    )


@triton.jit
def sum_splits(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + index, index < size, 0.0)
    tl.store(out + index, total.to(out.dtype.element_ty), index < size)


@triton.jit
def unpack_panels(
    panels: tl.tensor, out: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """The layout of mbuild_plugins/panels.py to rows. The grid is (panels, blocks of inputs)."""
    lane = tl.arange(0, 16)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    first = tl.program_id(0).to(tl.int64) * 16
    inside = (first + lane < outputs) & (column < inputs)
    panel = panels + first * (tl.cdiv(inputs, 4) * 4)
    values = tl.load(panel + column // 2 * 32 + lane * 2 + column % 2, inside)
    tl.store(out + (first + lane) * inputs + column, values, inside)
