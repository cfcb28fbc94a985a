"""Kernels of the image encoder. Its rows are the patches of several images, end to end."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.softmax import add_block, find_sequence


@triton.jit
def grid_rotary_table(
    coordinates: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    place = tl.load(coordinates + 2 * tl.program_id(0) + (column >= HALF // 2).to(tl.int32))
    angle = place * tl.load(frequencies + column, column < HALF, 0.0)
    row = out + tl.program_id(0) * 2 * HALF + column
    tl.store(row, tl.cos(angle), column < HALF)
    tl.store(row + HALF, tl.sin(angle), column < HALF)


@triton.jit
def rotate_patches(
    qkv: tl.tensor,
    rotary: tl.tensor,
    rotated: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Applies RoPE to a row's queries and keys. Queries also get softmax's scale, in base 2."""
    row = tl.program_id(0).to(tl.int64)
    HALF: tl.constexpr = DIM // 2
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM // 2)[None, :]
    inside = (head < 2 * HEADS) & (channel < HALF)
    scale = tl.where(head < HEADS, 1.4426950408889634 / DIM**0.5, 1.0)
    cos = tl.load(rotary + row * DIM + channel, channel < HALF, 0.0) * scale
    sin = tl.load(rotary + row * DIM + HALF + channel, channel < HALF, 0.0) * scale
    qkv += (row * 3 * HEADS + head) * DIM + channel
    rotated += (row * 2 * HEADS + head) * DIM + channel
    low, high = tl.load(qkv, inside, 0.0), tl.load(qkv + HALF, inside, 0.0)
    tl.store(rotated, (low * cos - high * sin).to(tl.bfloat16), inside)
    tl.store(rotated + HALF, (high * cos + low * sin).to(tl.bfloat16), inside)


@triton.jit
def attend_patches(
    qkv: tl.tensor,
    rotated: tl.tensor,
    out: tl.tensor,
    image_offsets: tl.tensor,
    images: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attends within each image. The grid is (rows // BLOCK_QUERIES + images, heads)."""
    image, head = find_sequence(image_offsets, images, BLOCK_QUERIES, 1), tl.program_id(1)
    begin, end = tl.load(image_offsets + image), tl.load(image_offsets + image + 1)
    first_row = begin + (tl.program_id(0) - begin // BLOCK_QUERIES - image) * BLOCK_QUERIES
    if first_row >= end:
        return
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    row = (first_row + tl.arange(0, BLOCK_QUERIES)).to(tl.int64)[:, None]
    own = (row < end) & (channel < DIM)
    query = tl.load(rotated + (row * 2 * HEADS + head) * DIM + channel, own, 0.0)

    weighted = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    peak = total - 3e38
    for start in range(begin, end, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        heads, inside = key.to(tl.int64)[:, None] * HEADS, (key < end)[:, None] & (channel < DIM)
        keys = tl.load(rotated + (2 * heads + HEADS + head) * DIM + channel, inside, 0.0)
        scores = tl.dot(query, tl.trans(keys))
        if start + BLOCK_KEYS > end:
            scores = tl.where((key < end)[None, :], scores, -float("inf"))
        values = tl.load(qkv + (3 * heads + 2 * HEADS + head) * DIM + channel, inside, 0.0)
        weighted, total, peak = add_block(weighted, total, peak, scores, values)
    attended = (weighted / total[:, None]).to(tl.bfloat16)
    tl.store(out + (row * HEADS + head) * DIM + channel, attended, own)
