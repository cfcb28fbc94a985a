"""Paged window attention.

The pool is [page][layer of the group][KV head][keys, values][16 tokens][DIM], in CACHE's type.
A step's sequences are padded with empty ones, and its rows with rows of no sequence.
"""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import narrow, widen
from mbuild_plugins.gpu.kernels.softmax import add_block, owner, rotated

PAGE_TOKENS = tl.constexpr(16)


@triton.jit
def _head_cache(
    kv_pool: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    """Where this program's KV head has its keys in page 0."""
    pool = tl.multiple_of(tl.load(kv_pool).to(tl.pointer_type(CACHE)), 16)
    return pool + (slot * KV_HEADS + tl.program_id(1)) * (2 * PAGE_TOKENS * DIM)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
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
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """The grid is (rows, KV heads). SHARING query heads share each KV head."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(sequence_offsets + sequences):
        return
    position = tl.load(positions + row)
    qkv += row * ((SHARING + 2) * KV_HEADS * DIM)
    rotary += row * DIM
    channel = tl.arange(0, BLOCK_DIM)

    # The queries take softmax's scale, in base 2, and their own.
    scale = 1.0 + beta * tl.log(1.0 + (position // scale_length).to(tl.float32))
    scale *= 1.4426950408889634 / DIM**0.5
    member = tl.arange(0, BLOCK_HEADS)[:, None]
    head, inside = (kv_head * SHARING + member) * DIM, (member < SHARING) & (channel < DIM)[None, :]
    query = rotated(qkv + head, inside, rotary, channel[None, :], DIM) * scale
    queries += row * (SHARING * KV_HEADS * DIM)
    tl.store(queries + head + channel[None, :], query.to(tl.bfloat16), inside)

    sequence = owner(sequence_offsets, sequences, 1, 0)
    table = page_table + tl.load(table_offsets + group * sequences + sequence)
    page = tl.load(table + position // PAGE_TOKENS).to(tl.int64)
    keys = _head_cache(kv_pool, slot, KV_HEADS, DIM, CACHE) + page * PAGE_SIZE
    keys += position % PAGE_TOKENS * DIM + channel
    source = qkv + (SHARING * KV_HEADS + kv_head) * DIM
    key = rotated(source, channel < DIM, rotary, channel, DIM)
    value = tl.load(source + KV_HEADS * DIM + channel, channel < DIM, 0.0).to(tl.float32)
    tl.store(keys, narrow(key, CACHE), channel < DIM)
    tl.store(keys + PAGE_TOKENS * DIM, narrow(value, CACHE), channel < DIM)


@triton.jit
def _attend(
    query: tl.tensor,
    newest: tl.tensor,
    window: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tl.tensor:
    """Online softmax over [first_key, end_key), outside which nothing is read.

    `newest` is each query's position. Returns the outputs, and log2 of each softmax's total.
    """
    channel = tl.arange(0, query.shape[1])
    weighted = tl.zeros(query.shape, tl.float32)
    total = tl.zeros((query.shape[0],), tl.float32)
    peak = total - 3e38  # finite, so that a wholly masked block rescales by 2^0
    for start in range(first_key, end_key, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        present = key < end_key
        page = tl.load(table + key // PAGE_TOKENS, present, 0).to(tl.int64)
        keys = cache + (page * PAGE_SIZE + key % PAGE_TOKENS * DIM)[:, None] + channel[None, :]
        inside = present[:, None] & (channel < DIM)[None, :]
        scores = tl.dot(query, tl.trans(widen(tl.load(keys, inside, 0.0))))
        distance = newest[:, None] - key[None, :]
        visible = (distance >= 0) & (distance < window) & present[None, :]
        scores = tl.where(visible, scores, -float("inf"))

        values = widen(tl.load(keys + PAGE_TOKENS * DIM, inside, 0.0))
        weighted, total, peak = add_block(weighted, total, peak, scores, values)
    return weighted / total[:, None], peak + tl.log2(total)


@triton.jit
def attend_chunks(
    queries: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    positions: tl.tensor,
    sequence_offsets: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    kv_pool: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Sequences of several rows. The grid is (rows // TOKENS + sequences, KV heads)."""
    TOKENS: tl.constexpr = BLOCK_QUERIES // SHARING
    sequence = owner(sequence_offsets, sequences, TOKENS, 1)
    begin, end = tl.load(sequence_offsets + sequence), tl.load(sequence_offsets + sequence + 1)
    first_row = begin + (tl.program_id(0) - begin // TOKENS - sequence) * TOKENS
    if end - begin < 2 or first_row >= end:
        return
    tokens, position = tl.minimum(TOKENS, end - first_row), tl.load(positions + first_row)

    lane, channel = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)
    token = tl.minimum(lane // SHARING, tokens - 1)
    head = ((first_row + token) * KV_HEADS + tl.program_id(1)) * SHARING + lane % SHARING
    index = head.to(tl.int64)[:, None] * DIM + channel[None, :]
    inside = (lane < tokens * SHARING)[:, None] & (channel < DIM)[None, :]
    attended, _ = _attend(
        tl.load(queries + index, inside, 0.0),
        position + token,
        window,
        tl.maximum(0, position + 1 - window),
        position + tokens,
        _head_cache(kv_pool, slot, KV_HEADS, DIM, CACHE),
        page_table + tl.load(table_offsets + group * sequences + sequence),
        DIM,
        PAGE_SIZE,
        BLOCK_KEYS,
    )
    tl.store(out + index, attended.to(tl.bfloat16), inside)


@triton.jit
def _split_length(keys: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """A split of under 128 keys would cost more to merge than it saves."""
    return tl.cdiv(keys, splits * 128) * 128


@triton.jit
def attend_decodes(
    queries: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    window: tl.tensor,
    positions: tl.tensor,
    sequence_offsets: tl.tensor,
    table_offsets: tl.tensor,
    page_table: tl.tensor,
    kv_pool: tl.tensor,
    sequences: tl.tensor,
    group: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Sequences of one row. The grid is (sequences, KV heads, splits of the keys)."""
    sequence, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    row = tl.load(sequence_offsets + sequence)
    if tl.load(sequence_offsets + sequence + 1) != row + 1:
        return
    length = tl.load(positions + row) + 1
    keys = tl.minimum(length, window)
    share = _split_length(keys, splits)
    if split * share >= keys:
        return

    member, channel = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    head = tl.program_id(1) * SHARING + member
    inside = (member < SHARING)[:, None] & (channel < DIM)
    first_key = length - keys + split * share
    attended, log_total = _attend(
        tl.load(queries + (row * KV_HEADS * SHARING + head)[:, None] * DIM + channel, inside, 0.0),
        length - 1 + member * 0,
        window,
        first_key,
        tl.minimum(first_key + share, length),
        _head_cache(kv_pool, slot, KV_HEADS, DIM, CACHE),
        page_table + tl.load(table_offsets + group * sequences + sequence),
        DIM,
        PAGE_SIZE,
        BLOCK_KEYS,
    )
    part = (sequence * KV_HEADS * SHARING + head) * splits + split
    tl.store(parts + part[:, None] * DIM + channel, attended, inside)
    tl.store(log_totals + part, log_total, member < SHARING)


@triton.jit
def merge_splits(
    parts: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    positions: tl.tensor,
    sequence_offsets: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """Finishes `attend_decodes`. The grid is (sequences, query heads)."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = tl.load(sequence_offsets + sequence)
    if tl.load(sequence_offsets + sequence + 1) != row + 1:
        return
    keys = tl.minimum(tl.load(positions + row) + 1, window)
    split, channel = tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_DIM)
    used = split * _split_length(keys, splits) < keys
    part = (sequence * heads + head) * splits + split

    logs = tl.load(log_totals + part, used, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = used[:, None] & (channel < DIM)[None, :]
    attended = tl.load(parts + part[:, None] * DIM + channel[None, :], inside, 0.0)
    merged = tl.sum(attended * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row * heads + head) * DIM + channel, merged.to(tl.bfloat16), channel < DIM)
