"""The first launch of paged attention, which applies RoPE and writes to the KV cache.

The pool is [page][layer of the group][KV head][keys, values][16 tokens][DIM], in CACHE's type. A
step is padded with empty sequences, and with rows that belong to no sequence. Latent attention's
pool is [page][layer of the group][16 tokens][KEY_DIM], where a key is the latent, then the rotary
key, then padding.
"""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import quantize
from mbuild_plugins.gpu.kernels.gemm import load_product
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs
from mbuild_plugins.gpu.kernels.softmax import find_sequence

PAGE_TOKENS = tl.constexpr(16)


@triton.jit
def head_cache(
    kv_pool: tl.tensor, head: tl.tensor, DIM: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """Returns the address of a KV head's keys in page 0. `head` counts over a group's layers."""
    pool = tl.multiple_of(tl.load(kv_pool).to(tl.pointer_type(CACHE)), 16)
    return pool + head * (2 * PAGE_TOKENS * DIM)


@triton.jit
def latent_cache(
    kv_pool: tl.tensor, slot: tl.tensor, KEY_DIM: tl.constexpr, CACHE: tl.constexpr
) -> tl.tensor:
    """Returns the address of a layer's latents in page 0."""
    return head_cache(kv_pool, 0, KEY_DIM, CACHE) + slot * (PAGE_TOKENS * KEY_DIM)


@triton.jit
def own_page(
    position: tl.tensor,
    sequence_offsets: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
) -> tl.tensor:
    """Returns the page of the row that has this program's number."""
    sequence = find_sequence(sequence_offsets, sequences, 1, 0)
    table = page_table + tl.load(table_offsets + group * sequences + sequence)
    return tl.load(table + position // PAGE_TOKENS).to(tl.int64)


@triton.jit
def query_scale(position: tl.tensor, beta: tl.tensor, scale_length: tl.tensor) -> tl.tensor:
    """Returns a query's position-dependent scale, times log2(e) since softmax runs in base 2."""
    periods = (position // scale_length).to(tl.float32)
    return (1.0 + beta * tl.log(1.0 + periods)) * 1.4426950408889634


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    partial_sums: tl.tensor,
    splits: tl.tensor,
    rotary: tl.tensor,
    queries: tl.tensor,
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
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Handles GQA_GROUP query heads, one key and one value. The grid is (rows, KV heads)."""
    let_next_kernel_start(OVERLAP)
    HALF: tl.constexpr = DIM // 2
    WIDTH: tl.constexpr = (GQA_GROUP + 2) * KV_HEADS * DIM
    row, kv_head = tl.program_id(0), tl.program_id(1)
    if row >= tl.load(sequence_offsets + sequences):
        wait_for_inputs(OVERLAP)
        return
    position = tl.load(positions + row)
    page = own_page(position, sequence_offsets, table_offsets, page_table, sequences, group)
    keys = head_cache(kv_pool, slot * KV_HEADS + kv_head, DIM, CACHE) + page * PAGE_SIZE

    member, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM // 2)[None, :]
    is_query, inside = member < GQA_GROUP, (member < GQA_GROUP + 2) & (channel < HALF)
    head = tl.where(is_query, kv_head * GQA_GROUP + member, member * KV_HEADS + kv_head)
    index, size = row * WIDTH + head * DIM + channel, tl.num_programs(0) * WIDTH
    scale = tl.where(is_query, query_scale(position, beta, scale_length) * DIM**-0.5, 1.0)

    wait_for_inputs(OVERLAP)
    rotates = (member <= GQA_GROUP) & (channel < HALF)
    angles = tl.broadcast_to(rotary + row * DIM + channel, rotates.shape)
    cos, sin = tl.load(angles, rotates, 1.0) * scale, tl.load(angles + HALF, rotates, 0.0) * scale
    low = load_product(qkv, partial_sums, splits, size, index, inside)
    high = load_product(qkv, partial_sums, splits, size, index + HALF, inside)
    low, high = low * cos - high * sin, high * cos + low * sin

    queries += (row * (GQA_GROUP * KV_HEADS) + head) * DIM + channel
    tl.store(queries, low.to(tl.bfloat16), inside & is_query)
    tl.store(queries + HALF, high.to(tl.bfloat16), inside & is_query)
    cached = keys + ((member - GQA_GROUP) * PAGE_TOKENS + position % PAGE_TOKENS) * DIM + channel
    tl.store(cached, quantize(low, CACHE), inside & ~is_query)
    tl.store(cached + HALF, quantize(high, CACHE), inside & ~is_query)
