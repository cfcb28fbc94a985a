"""The launches of latent attention that come before and after those of attention.py.

Each head's key projection is folded into its query, and its value projection is applied to what
the head attended to. Between the two, all heads share one key, whose latent is also the value.
"""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import quantize
from mbuild_plugins.gpu.kernels.gemm import load_product
from mbuild_plugins.gpu.kernels.kv_cache import PAGE_TOKENS, latent_cache, own_page, query_scale
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs


@triton.jit
def cache_latent(
    q: tl.tensor,
    kv: tl.tensor,
    partial_sums: tl.tensor,
    splits: tl.tensor,
    rotary: tl.tensor,
    kv_norm: tl.tensor,
    queries: tl.tensor,
    query_scales: tl.tensor,
    epsilon: tl.tensor,
    softmax_scale: tl.tensor,
    beta: tl.tensor,
    scale_length: tl.tensor,
    positions: tl.tensor,
    sequence_offsets: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    kv_pool: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PLAIN: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Caches a row's normed latent and rotated key, and writes the rotary part of its queries.

    The rotated channels are stored as two halves, whether or not they were interleaved.
    """
    let_next_kernel_start(OVERLAP)
    HEADS: tl.constexpr = KV_HEADS * GQA_GROUP
    HALF: tl.constexpr = ROTARY // 2
    PARTNER: tl.constexpr = 1 if INTERLEAVED else HALF
    row = tl.program_id(0)
    if row >= tl.load(sequence_offsets + sequences):
        wait_for_inputs(OVERLAP)
        return
    position = tl.load(positions + row)
    page = own_page(position, sequence_offsets, table_offsets, page_table, sequences, group)
    key = latent_cache(kv_pool, slot, KEY_DIM, CACHE) + page * PAGE_SIZE
    key += position % PAGE_TOKENS * KEY_DIM
    scale = query_scale(position, beta, scale_length) * softmax_scale
    channel, angle = tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_HALF)[None, :]
    gain, turns = tl.load(kv_norm + channel, channel < DIM, 0.0), angle < HALF
    first, size = row * (DIM + ROTARY), tl.num_programs(0) * (DIM + ROTARY)
    low_channel = angle * 2 if INTERLEAVED else angle

    wait_for_inputs(OVERLAP)
    latent = load_product(kv, partial_sums, splits, size, first + channel, channel < DIM)
    latent *= tl.rsqrt(tl.sum(latent * latent) / DIM + epsilon) * gain
    tl.store(key + channel, quantize(latent, CACHE), channel < DIM)

    cos = tl.load(rotary + row * ROTARY + angle, turns, 0.0)
    sin = tl.load(rotary + row * ROTARY + HALF + angle, turns, 0.0)
    low = load_product(kv, partial_sums, splits, size, first + DIM + low_channel, turns)
    high = load_product(kv, partial_sums, splits, size, first + DIM + low_channel + PARTNER, turns)
    tl.store(key + DIM + angle, quantize(low * cos - high * sin, CACHE), turns)
    tl.store(key + DIM + HALF + angle, quantize(high * cos + low * sin, CACHE), turns)

    head = tl.arange(0, BLOCK_HEADS)[:, None]
    source, inside = q + (row * HEADS + head) * (PLAIN + ROTARY) + PLAIN, (head < HEADS) & turns
    low = tl.load(source + low_channel, inside, 0.0).to(tl.float32) * scale
    high = tl.load(source + low_channel + PARTNER, inside, 0.0).to(tl.float32) * scale
    rotated = queries + (row * HEADS + head) * KEY_DIM + DIM + angle
    tl.store(rotated, (low * cos - high * sin).to(tl.bfloat16), inside)
    tl.store(rotated + HALF, (high * cos + low * sin).to(tl.bfloat16), inside)
    tl.store(query_scales + row, scale)


@triton.jit
def project_heads(
    x: tl.tensor,
    x_scale: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    sequence_offsets: tl.tensor,
    sequences: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiplies each head by its own matrix. The grid is (output blocks, heads, row blocks).

    `weight` is [heads, OUTPUTS, INPUTS]. A stride is the distance from one head to the next.
    """
    let_next_kernel_start(OVERLAP)
    head, first_row, lane = tl.program_id(1), tl.program_id(2) * BLOCK, tl.arange(0, BLOCK)
    rows = tl.load(sequence_offsets + sequences)
    row, output = (first_row + lane)[:, None], tl.program_id(0) * BLOCK + lane
    vector = row * tl.num_programs(1) + head
    weights = weight + (head * OUTPUTS + tl.minimum(output, OUTPUTS - 1))[:, None] * INPUTS
    wait_for_inputs(OVERLAP)
    if first_row >= rows:
        return
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, INPUTS, BLOCK):
        column = (start + lane)[None, :]
        left = tl.load(x + vector * X_STRIDE + column, (row < rows) & (column < INPUTS), 0.0)
        sums = tl.dot(left, tl.load(weights + column, column < INPUTS, 0.0).T, sums)
    if x_scale is not None:
        sums *= tl.load(x_scale + row, row < rows, 0.0)
    inside = (row < rows) & (output < OUTPUTS)[None, :]
    tl.store(out + vector * OUT_STRIDE + output[None, :], sums.to(tl.bfloat16), inside)
