"""The launches of a mixture of experts, other than its two GEMMs.

A pair is a token with one of its choices, and has the number token * CHOSEN + choice. Everything
between `choose` and `combine` has one row for each pair. No row is moved: `list_pairs` lists each
expert's pairs, and the GEMMs read and write the rows on those lists.
"""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import quantize, row_scale
from mbuild_plugins.gpu.kernels.gemm import load_product
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs

_NO_EXPERT = tl.constexpr(-1)


@triton.jit
def choose(
    router_logits: tl.tensor,
    choices: tl.tensor,
    pair_weights: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    pair_scales: tl.tensor,
    sequence_offsets: tl.tensor,
    sequences: tl.tensor,
    routed_scale: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Chooses a token's experts, and with `codes` quantizes its row. Padding chooses none."""
    let_next_kernel_start(OVERLAP)
    token, expert = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    first_pair, tokens = token * CHOSEN, tl.load(sequence_offsets + sequences)
    wait_for_inputs(OVERLAP)
    if token >= tokens:
        tl.store(choices + first_pair + expert, _NO_EXPERT, expert < CHOSEN)
        return
    logits = tl.load(router_logits + token * EXPERTS + expert, expert < EXPERTS, -float("inf"))
    # With NaN ranked last, a token always has CHOSEN different experts, as the GEMMs' grids assume.
    logits = tl.where(logits > -float("inf"), logits, -float("inf"))
    rank = tl.full((BLOCK_EXPERTS,), CHOSEN, tl.int32)
    for choice in range(CHOSEN):
        largest = tl.max(tl.where(rank == CHOSEN, logits, -float("inf")))
        best = tl.min(tl.where((rank == CHOSEN) & (logits == largest), expert, BLOCK_EXPERTS))
        rank = tl.where(expert == best, choice, rank)
    weights = tl.where(rank < CHOSEN, tl.exp(logits - tl.max(logits)), 0.0)
    weights *= routed_scale / tl.sum(weights)
    tl.store(choices + first_pair + rank, expert, rank < CHOSEN)
    tl.store(pair_weights + first_pair + rank, weights, rank < CHOSEN)
    if codes is not None:
        column = tl.arange(0, BLOCK)
        values = tl.load(x + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        scale = row_scale(tl.max(tl.abs(values)), None, 0)
        tl.store(pair_scales + first_pair + expert, scale, expert < CHOSEN)
        in_fp8 = quantize(values / scale, codes.dtype.element_ty)
        tl.store(codes + token * WIDTH + column, in_fp8, column < WIDTH)


@triton.jit
def list_pairs(
    choices: tl.tensor,
    pair_lists: tl.tensor,
    pair_counts: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Lists one expert's pairs in order, in its row of `pair_lists` [experts, pairs]."""
    let_next_kernel_start(OVERLAP)
    expert, count = tl.program_id(0), 0
    wait_for_inputs(OVERLAP)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = (tl.load(choices + pair, pair < pairs, _NO_EXPERT) == expert).to(tl.int32)
        tl.store(pair_lists + expert * pairs + count + tl.cumsum(own) - 1, pair, own != 0)
        count += tl.sum(own)
    tl.store(pair_counts + expert, count)


@triton.jit
def swiglu(
    product: tl.tensor,
    partial_sums: tl.tensor,
    splits: tl.tensor,
    choices: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (pairs, blocks). With `out_scale` it quantizes, and a row must be one block."""
    let_next_kernel_start(OVERLAP)
    pair, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    if tl.load(choices + pair) == _NO_EXPERT:
        return
    product += pair * (2 * WIDTH)
    partial_sums += pair * (2 * WIDTH)
    size, inside = tl.num_programs(0) * (2 * WIDTH), column < WIDTH
    gate = load_product(product, partial_sums, splits, size, column, inside)
    values = gate * tl.sigmoid(gate)
    values *= load_product(product, partial_sums, splits, size, column + WIDTH, inside)
    if out_scale is not None:
        scale = row_scale(tl.max(tl.abs(values)), None, 0)
        tl.store(out_scale + pair, scale)
        values /= scale
    tl.store(out + pair * WIDTH + column, quantize(values, out.dtype.element_ty), inside)


@triton.jit
def combine(
    product: tl.tensor,
    partial_sums: tl.tensor,
    splits: tl.tensor,
    choices: tl.tensor,
    pair_weights: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes the weighted sum of a token's pairs, or 0 for padding. Its grid is (rows, blocks)."""
    let_next_kernel_start(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    choice = tl.arange(0, BLOCK_CHOSEN)[:, None]
    pair, size = token * CHOSEN + choice, tl.num_programs(0) * (CHOSEN * WIDTH)
    wait_for_inputs(OVERLAP)
    present = (choice < CHOSEN) & (tl.load(choices + token * CHOSEN) != _NO_EXPERT)
    index, inside = pair * WIDTH + column[None, :], present & (column < WIDTH)[None, :]
    results = load_product(product, partial_sums, splits, size, index, inside)
    total = tl.sum(results * tl.load(pair_weights + pair, present, 0.0), 0)
    tl.store(out + token * WIDTH + column, total.to(out.dtype.element_ty), column < WIDTH)
