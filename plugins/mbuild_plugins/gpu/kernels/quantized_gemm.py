"""The GEMM kernel for weights that have a scale for each group of inputs."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.gemm import find_tile, store_product, tile_rows, weight_rows
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs
from mbuild_plugins.gpu.kernels.weight_tiles import (
    load_fp8_codes,
    load_groups,
    load_output_scales,
    load_weights,
)


@triton.jit
def _load_activations(
    x_rows: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    column, inside = tl.arange(0, DEPTH)[None, :], present[:, None]
    if not WHOLE:
        inside &= column < inputs - start
    return tl.load(x_rows[:, None] + column + start, inside, 0.0)


@triton.jit
def _alternate_pairs(halves: tl.tensor) -> tl.tensor:
    """Turns [rows, half of the inputs, 2] into [rows, inputs], taking a pair from each in turn."""
    ROWS: tl.constexpr = halves.shape[0]
    HALF: tl.constexpr = halves.shape[1]
    return halves.reshape(ROWS, HALF // 2, 2, 2).permute(0, 1, 3, 2).reshape(ROWS, 2 * HALF)


@triton.jit
def add_product(
    sums: tl.tensor,
    weights: tl.tensor,
    x_rows: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    WHOLE: tl.constexpr,
    IN_HALVES: tl.constexpr,
) -> tl.tensor:
    """Multiplies a tile of `load_weights` by the rows at `x_rows`, and adds it to [outputs, rows].

    For `mma.sync`, Triton gives each thread four neighbouring inputs of an unpacked tile. IN_HALVES
    reorders both operands so that those are the pairs which the thread already has, and none moves.
    """
    OUTPUTS: tl.constexpr = weights.shape[0]
    HALF: tl.constexpr = weights.shape[1] // 2
    if IN_HALVES:
        low = _load_activations(x_rows, present, start, inputs, HALF, WHOLE)
        high = _load_activations(x_rows, present, start + HALF, inputs, HALF, WHOLE)
        values = _alternate_pairs(tl.join(low, high))
        weights = _alternate_pairs(weights.reshape(OUTPUTS, 2, HALF).permute(0, 2, 1))
    else:
        values = _load_activations(x_rows, present, start, inputs, 2 * HALF, WHOLE)
    return tl.dot(weights, values.to(tl.bfloat16).T, sums)


@triton.jit
def gemm(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    output_scale: tl.tensor,
    zero_point: tl.tensor,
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
    CODES: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    IN_HALVES: tl.constexpr,
    DOTS: tl.constexpr,
    STAGES: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Has the grid and the results of `gemm.gemm`.

    The weight is always the left operand, which is the one that Hopper takes from registers. With
    two `DOTS` in a block, Triton gives each warp outputs of its own, so no two convert one weight.
    With `x_scale` both operands are FP8, and a block must lie within one group.
    """
    let_next_kernel_start(OVERLAP)
    OUTPUTS: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    DEPTH: tl.constexpr = BLOCK_INPUTS // DOTS
    WHOLE: tl.constexpr = WHOLE_BLOCKS
    blocks, split, splits = tl.cdiv(inputs, BLOCK_INPUTS), tl.program_id(1), tl.num_programs(1)
    expert, count, first_row, first_output = find_tile(
        pair_counts, rows, outputs, EXPERTS, BLOCK_ROWS, OUTPUTS, OVERLAP
    )
    if EXPERTS > 0 and expert == EXPERTS:
        return
    row = tile_rows(pair_lists, expert, count, first_row, rows, BLOCK_ROWS)
    x_row = row // pairs_per_row if EXPERTS else row
    output = expert * outputs + weight_rows(first_output, outputs, OUTPUTS, BLOCK_OUTPUTS)
    x_rows, present = x + x_row.to(tl.int64) * inputs, row < rows

    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    wait_for_inputs(OVERLAP)
    first_block, end_block = blocks * split // splits, blocks * (split + 1) // splits
    # Given a path around the loop, ptxas may make Hopper wait for every product (its note C7515).
    tl.assume(first_block < end_block)
    # Unless the loop itself is given stages, Triton prefetches only the operands of a dot.
    for block in tl.range(first_block, end_block, num_stages=STAGES):
        for part in tl.static_range(DOTS):
            start = block * BLOCK_INPUTS + part * DEPTH
            if x_scale is None:
                weights = load_weights(
                    weight,
                    scale,
                    zero_point,
                    output,
                    start,
                    inputs,
                    CODES,
                    SCALE,
                    GROUP,
                    DEPTH,
                    WHOLE,
                )
                sums = add_product(sums, weights, x_rows, present, start, inputs, WHOLE, IN_HALVES)
            else:
                values = _load_activations(x_rows, present, start, inputs, DEPTH, WHOLE)
                codes = load_fp8_codes(weight, output, start, inputs, DEPTH, WHOLE)
                scales = load_groups(scale, output, start, inputs, SCALE, GROUP, DEPTH, True)
                sums += tl.dot(codes, values.T) * scales

    product = sums.T * load_output_scales(scale, output_scale, output, CODES, SCALE, GROUP)[None, :]
    row = tile_rows(pair_lists, expert, count, first_row, rows, BLOCK_ROWS)
    store_product(
        product, x_scale, out, partial_sums, keep_float32, row, first_output, rows, outputs, GATED
    )
