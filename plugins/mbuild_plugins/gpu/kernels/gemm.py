"""The GEMM kernels, which compute out = x * weight^T in BF16, W8A16 or W8A8."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import dequantize
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs

_BAND_ROWS = tl.constexpr(1024)


@triton.jit
def tile_origin(
    rows: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    first_program: tl.tensor,
) -> tl.tensor:
    """Returns the first row and first output of this program's tile.

    Tiles are ordered so that neighbours share weights, and a band of rows stays in L2.
    """
    BAND: tl.constexpr = _BAND_ROWS // ROWS
    band_tiles = BAND * tl.cdiv(outputs, OUTPUTS)
    tile = tl.program_id(0) - first_program
    band, within = tile // band_tiles, tile % band_tiles
    height = tl.minimum(BAND, tl.cdiv(rows, ROWS) - band * BAND)
    return (band * BAND + within % height) * ROWS, within // height * OUTPUTS


@triton.jit
def weight_rows(
    first_output: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr
) -> tl.tensor:
    """A gated tile has its gate rows and then its up rows. Rows past the end repeat the last."""
    lane = tl.arange(0, BLOCK_OUTPUTS)
    return lane // OUTPUTS * outputs + tl.minimum(first_output + lane % OUTPUTS, outputs - 1)


@triton.jit
def find_tile(
    pair_counts: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """Returns this program's expert, that expert's number of rows, and the tile's origin.

    With EXPERTS, the rows are the pairs that experts.py describes, and the weight stacks every
    expert's. The experts' tiles follow one another, and a program after the last gets the expert
    EXPERTS. That is rounded up to a power of two, and the experts which this adds have no pairs.
    """
    if EXPERTS:
        program = tl.program_id(0)
        wait_for_inputs(OVERLAP)
        counts = tl.load(pair_counts + tl.arange(0, EXPERTS))
        ends = tl.cumsum(tl.cdiv(counts, ROWS)) * tl.cdiv(outputs, OUTPUTS)
        expert = tl.sum((ends <= program).to(tl.int32))
        count = tl.load(pair_counts + expert, expert < EXPERTS, 1)
        start = tl.where(expert < EXPERTS, tl.max(tl.where(ends <= program, ends, 0)), program)
    else:
        expert, count, start = 0, rows, 0
    first_row, first_output = tile_origin(count, outputs, ROWS, OUTPUTS, start)
    return expert, count, first_row, first_output


@triton.jit
def tile_rows(
    pair_lists: tl.tensor,
    expert: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Returns the tile's rows of `out`, with `rows` or more for those that it lacks.

    A kernel calls this again after its loop, which has no registers to keep them in.
    """
    row = first_row + tl.arange(0, ROWS)
    if pair_lists is not None:
        row = tl.load(pair_lists + expert * rows + row, row < count, rows, volatile=True)
    return row


@triton.jit
def store_product(
    product: tl.tensor,
    x_scale: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    keep_float32: tl.tensor,
    row: tl.tensor,
    first_output: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    """Scales a tile's rows, and writes it, its SwiGLU or its partial sums."""
    OUTPUTS: tl.constexpr = product.shape[1] // 2 if GATED else product.shape[1]
    if x_scale is not None:
        product *= tl.load(x_scale + row, row < rows, 0.0)[:, None]
    output = first_output + tl.arange(0, OUTPUTS)
    index = row.to(tl.int64)[:, None] * outputs + output[None, :]
    inside = (row < rows)[:, None] & (output < outputs)[None, :]
    if GATED:
        gate, up = product.reshape(product.shape[0], 2, OUTPUTS).permute(0, 2, 1).split()
        tl.store(out + index, (gate * tl.sigmoid(gate) * up).to(tl.bfloat16), inside)
    elif keep_float32:
        tl.store(partial_sums + tl.program_id(1) * rows * outputs + index, product, inside)
    else:
        tl.store(out + index, product.to(tl.bfloat16), inside)


@triton.jit
def gemm(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    pair_lists: tl.tensor,
    pair_counts: tl.tensor,
    pairs_per_row: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    keep_float32: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EXPERTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes one tile for one split of the inputs (split-K). The grid is (tiles, splits).

    With `keep_float32`, split s writes partial_sums[s] instead of `out`. GATED applies SwiGLU, so
    the weight has twice `outputs` rows. WEIGHT_FIRST makes the weight the left operand: Hopper's
    instructions need 64 rows there but only 16 columns on the right, so a decode step can use them
    too. `find_tile` describes EXPERTS.
    """
    let_next_kernel_start(OVERLAP)
    OUTPUTS: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    blocks, split, splits = tl.cdiv(inputs, BLOCK_INPUTS), tl.program_id(1), tl.num_programs(1)
    depth = tl.arange(0, BLOCK_INPUTS)[None, :]
    expert, count, first_row, first_output = find_tile(
        pair_counts, rows, outputs, EXPERTS, BLOCK_ROWS, OUTPUTS, OVERLAP
    )
    if EXPERTS > 0 and expert == EXPERTS:
        return
    row = tile_rows(pair_lists, expert, count, first_row, rows, BLOCK_ROWS)
    if EXPERTS > 0 and BLOCK_ROWS >= 128:
        # Repeating the last row takes the masks out of a loop that is bound by its instructions.
        row, present = tl.minimum(row, rows - 1), tl.full((BLOCK_ROWS, 1), True, tl.int1)
    else:
        present = (row < rows)[:, None]
    x_row = row // pairs_per_row if EXPERTS else row
    weight_row = expert * outputs + weight_rows(first_output, outputs, OUTPUTS, BLOCK_OUTPUTS)
    xs = x + x_row.to(tl.int64)[:, None] * inputs + depth
    weights = weight + weight_row.to(tl.int64)[:, None] * inputs + depth

    if WEIGHT_FIRST:
        sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    else:
        sums = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32)
    wait_for_inputs(OVERLAP)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        start = block * BLOCK_INPUTS
        if WHOLE_BLOCKS:
            left = tl.load(xs + start, present, 0.0)
            right = tl.load(weights + start)
        else:
            left = tl.load(xs + start, present & (depth < inputs - start), 0.0)
            right = tl.load(weights + start, depth < inputs - start, 0.0)
        if x_scale is None:
            left, right = left.to(tl.bfloat16), dequantize(right, tl.bfloat16)
        sums = tl.dot(right, left.T, sums) if WEIGHT_FIRST else tl.dot(left, right.T, sums)
    product = sums.T if WEIGHT_FIRST else sums

    if scale is not None:
        product *= tl.load(scale + weight_row)[None, :]
    row = tile_rows(pair_lists, expert, count, first_row, rows, BLOCK_ROWS)
    store_product(
        product, x_scale, out, partial_sums, keep_float32, row, first_output, rows, outputs, GATED
    )


@triton.jit
def _add_splits(
    partial_sums: tl.tensor, splits: tl.tensor, size: tl.tensor, index: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    total = tl.zeros(index.shape, tl.float32)
    for first in range(0, splits, 4):
        for step in tl.static_range(4):  # so that several loads are in flight
            split = first + step
            total += tl.load(partial_sums + split * size + index, inside & (split < splits), 0.0)
    return total


@triton.jit
def load_product(
    out: tl.tensor,
    partial_sums: tl.tensor,
    splits: tl.tensor,
    size: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Reads a GEMM's result in the next kernel, which saves the launch of `sum_splits`."""
    if splits > 1:
        values = _add_splits(partial_sums, splits, size, index, inside)
    else:
        values = tl.load(out + index, inside, 0.0).to(tl.float32)
    return values


@triton.jit
def sum_splits(
    partial_sums: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    let_next_kernel_start(OVERLAP)
    wait_for_inputs(OVERLAP)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = _add_splits(partial_sums, splits, size, index, index < size)
    tl.store(out + index, total.to(out.dtype.element_ty), index < size)
