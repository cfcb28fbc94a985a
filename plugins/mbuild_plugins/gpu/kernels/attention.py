"""Paged attention with a sliding window, over the KV cache that kv_cache.py describes.

`attend_decodes` takes the sequences with up to DECODE_ROWS new tokens, and `attend_chunks` takes
the rest. Both split the keys among programs, according to the real lengths in the step. Each split
writes a partial result to one slot of `attended` and `log_totals`. The first split of a row uses
the slot with that row's number, and later splits use extra slots after the last row.
`split_index[row]` holds the first extra slot, the number of them and their stride, which
attention_merge.py reads.

ROTARY is 0, except in latent attention (see latent.py). There a key has that many channels after
its DIM, and those DIM are also the value. Every "KV head" then reads the same cache. KEY_DIM is the
distance from one key or query to the next.
"""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import dequantize
from mbuild_plugins.gpu.kernels.kv_cache import PAGE_TOKENS, head_cache, latent_cache
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs
from mbuild_plugins.gpu.kernels.softmax import add_block

_LOWEST = tl.constexpr(-3e38)  # finite, so that a wholly masked block rescales by 2^0


@triton.jit
def _sequence_span(
    sequence: tl.tensor,
    sequences: tl.tensor,
    sequence_offsets: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
) -> tl.tensor:
    """Returns the first row, new tokens, first position and visible keys of each sequence."""
    first_row = tl.load(sequence_offsets + sequence, sequence < sequences, 0)
    rows = tl.load(sequence_offsets + sequence + 1, sequence < sequences, 0) - first_row
    position = tl.load(positions + first_row, rows > 0, 0)
    return first_row, rows, position, tl.minimum(position, window - 1) + rows


@triton.jit
def _attend(
    arrays: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    position: tl.tensor,
    window: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    first_slot: tl.tensor,
    extra_slots: tl.tensor,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Runs online softmax for some rows over keys [first_key, end_key), and reads no others."""
    queries, attended, log_totals, split_index = arrays
    # Dequantizing an FP8 cache to FP16 takes one instruction for two values.
    DTYPE: tl.constexpr = tl.bfloat16 if cache.dtype.element_ty.is_bf16() else tl.float16
    lane, channel = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    token, head = lane // GQA_GROUP, kv_head * GQA_GROUP + lane % GQA_GROUP
    inside = (token < rows)[:, None] & (channel < DIM)
    query_start = ((first_row + token) * (KV_HEADS * GQA_GROUP) + head)[:, None] * KEY_DIM
    query = tl.load(queries + (query_start + channel), inside, 0.0).to(DTYPE)
    if ROTARY:
        # Tensor cores take at least 16 channels.
        turned = tl.arange(0, max(triton.next_power_of_2(ROTARY), 16))[None, :]
        present = (token < rows)[:, None] & (turned < ROTARY)
        rotary_query = tl.load(queries + query_start + DIM + turned, present, 0.0).to(DTYPE)

    weighted = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    peak = total + _LOWEST
    for start in range(first_key, end_key, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        stored = tl.minimum(key, end_key - 1).to(tl.uint32)
        page = tl.load(table + stored // PAGE_TOKENS).to(tl.uint32).to(tl.int64)
        keys = cache + (page * PAGE_SIZE + stored % PAGE_TOKENS * KEY_DIM)[:, None]
        values = dequantize(_load_heads(keys + channel, channel, DIM), DTYPE)
        scores = tl.dot(query, values.T)
        if ROTARY:
            rotary_keys = dequantize(_load_heads(keys + DIM + turned, turned, ROTARY), DTYPE)
            scores = tl.dot(rotary_query, rotary_keys.T, scores)
        # Only the blocks at the diagonal and at the window's edge hold a key that a row cannot see.
        if (start + BLOCK_KEYS > position + 1) | (position + rows - start > window):
            distance = (position + tl.minimum(token, rows - 1))[:, None] - key[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        if not ROTARY:
            stored_values = _load_heads(keys + channel + PAGE_TOKENS * DIM, channel, DIM)
            values = dequantize(stored_values, DTYPE)
        elif DTYPE.is_fp16():
            # Triton does not prefetch an FP8 load that two dots convert, so latents are read again,
            # from L2. The eviction policy keeps it from merging the two loads.
            values = dequantize(_load_heads(keys + channel, channel, DIM, "evict_first"), DTYPE)
        weighted, total, peak = add_block(weighted, total, peak, scores, values)

    total = tl.maximum(total, 1e-30)  # a row may see none of this split's keys
    result_slot = (first_slot + token) * (KV_HEADS * GQA_GROUP) + head
    result = (weighted / total[:, None]).to(tl.bfloat16)
    tl.store(attended + result_slot[:, None] * DIM + channel, result, inside)
    tl.store(log_totals + result_slot, peak + tl.log2(total), token < rows)
    if (first_slot == first_row) & (kv_head == 0):
        first, count, stride = extra_slots
        tl.store(split_index + (first_row + lane) * 3, first + lane, lane < rows)
        tl.store(split_index + (first_row + lane) * 3 + 1, count, lane < rows)
        tl.store(split_index + (first_row + lane) * 3 + 2, stride, lane < rows)


@triton.jit
def _load_heads(
    pointers: tl.tensor, channel: tl.tensor, DIM: tl.constexpr, EVICTION: tl.constexpr = ""
) -> tl.tensor:
    if channel.shape[1] == DIM:
        heads = tl.load(pointers, eviction_policy=EVICTION)
    else:
        heads = tl.load(pointers, channel < DIM, 0.0, eviction_policy=EVICTION)
    return heads


@triton.jit
def _own_cache(
    kv_pool: tl.tensor,
    slot: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    ROTARY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    if ROTARY:
        cache = latent_cache(kv_pool, slot, KEY_DIM, CACHE)
    else:
        cache = head_cache(kv_pool, slot * KV_HEADS + kv_head, KEY_DIM, CACHE)
    return cache


@triton.jit
def attend_decodes(
    queries: tl.tensor,
    attended: tl.tensor,
    log_totals: tl.tensor,
    split_index: tl.tensor,
    first_extra_slot: tl.tensor,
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
    GQA_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DECODE_ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attends for short sequences. The grid is (KV heads, shares), and fills the GPU once.

    The sequences' blocks of keys are laid end to end and cut into equal shares, as in Stream-K.
    Each sequence is followed by one empty block, which stands for the cost of starting it.
    """
    let_next_kernel_start(OVERLAP)
    kv_head, program = tl.program_id(0), tl.program_id(1)
    all_sequences = tl.arange(0, BLOCK_SEQUENCES)
    _, all_rows, _, all_keys = _sequence_span(
        all_sequences, sequences, sequence_offsets, positions, window
    )
    is_decode = (all_rows > 0) & (all_rows <= DECODE_ROWS)
    costs = tl.where(is_decode, tl.cdiv(all_keys, BLOCK_KEYS) + 1, 0)
    ends = tl.cumsum(costs)
    # A split of under 128 keys would cost more to merge than it saves.
    share = tl.maximum(tl.cdiv(tl.sum(costs), tl.num_programs(1)), 128 // BLOCK_KEYS)
    low, high = program * share, (program + 1) * share
    in_share = is_decode & (ends > low) & (ends - costs < high)
    start = tl.sum(tl.where(ends <= low, costs, 0))
    first, last = (
        tl.min(tl.where(in_share, all_sequences, sequences)),
        tl.max(tl.where(in_share, all_sequences, -1)),
    )
    cache = _own_cache(kv_pool, slot, kv_head, KV_HEADS, ROTARY, KEY_DIM, CACHE)

    wait_for_inputs(OVERLAP)
    for sequence in range(first, last + 1):
        table = page_table + tl.load(table_offsets + group * sequences + sequence)
        row, rows, position, keys = _sequence_span(
            sequence, sequences, sequence_offsets, positions, window
        )
        if rows <= DECODE_ROWS:
            end, oldest = start + tl.cdiv(keys, BLOCK_KEYS), position + rows - keys
            result_slot = first_extra_slot + program * DECODE_ROWS
            if low < end:
                _attend(
                    (queries, attended, log_totals, split_index),
                    cache,
                    table,
                    kv_head,
                    row,
                    rows,
                    position,
                    window,
                    oldest + tl.maximum(low - start, 0) * BLOCK_KEYS,
                    oldest + tl.minimum((high - start) * BLOCK_KEYS, keys),
                    tl.where(low <= start, row, result_slot),
                    (result_slot + DECODE_ROWS, (end - 1) // share - program, DECODE_ROWS),
                    KV_HEADS,
                    GQA_GROUP,
                    DIM,
                    PAGE_SIZE,
                    BLOCK_DIM,
                    ROTARY,
                    KEY_DIM,
                    BLOCK_QUERIES,
                    BLOCK_KEYS,
                )
            start = end + 1


@triton.jit
def attend_chunks(
    queries: tl.tensor,
    attended: tl.tensor,
    log_totals: tl.tensor,
    split_index: tl.tensor,
    first_extra_slot: tl.tensor,
    max_extra_tiles: tl.tensor,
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
    GQA_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CACHE: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DECODE_ROWS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SEQUENCES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attends for prefill chunks. The grid fills the GPU once, and programs take tasks in turn.

    A task is one (tile, split, KV head). Every tile has the same number of splits, so that tiles
    read the same keys at the same time, from L2. The kernel picks the number of splits that
    finishes soonest, counting whole waves of tasks.
    """
    let_next_kernel_start(OVERLAP)
    ROWS: tl.constexpr = BLOCK_QUERIES // GQA_GROUP
    programs, all_sequences = tl.num_programs(0), tl.arange(0, BLOCK_SEQUENCES)
    _, all_rows, _, all_keys = _sequence_span(
        all_sequences, sequences, sequence_offsets, positions, window
    )
    counts = tl.where(all_rows > DECODE_ROWS, tl.cdiv(all_rows, ROWS), 0)
    tiles, longest = tl.sum(counts), tl.max(tl.where(counts > 0, all_keys, 0))
    choices = 1 + tl.arange(0, 128)
    # Starting and merging a task costs about as much as 128 keys. Over several waves, a program's
    # long and short tasks even out to those of a chunk's middle tile.
    middle = tl.max(tl.where(counts > 0, all_keys - all_rows // 2, 0))
    times = tl.cdiv(tiles * choices * KV_HEADS, programs) * (middle // choices + 128)
    times = tl.maximum(times, longest // choices + 128)
    times = tl.where(tiles * (choices - 1) <= max_extra_tiles, times, 2**31 - 1)
    splits = tl.min(tl.where(times == tl.min(times), choices, 128))
    tasks, ends = tiles * splits * KV_HEADS, tl.cumsum(counts)

    wait_for_inputs(OVERLAP)
    for wave in range(tl.cdiv(tasks, programs)):
        # The last tiles see the most keys. They go first, and waves go back and forth.
        place = tl.where(wave % 2 == 0, tl.program_id(0), programs - 1 - tl.program_id(0))
        task = tasks - 1 - wave * programs - place
        if task >= 0:
            kv_head, split = task % KV_HEADS, task // KV_HEADS % splits
            tile = task // (KV_HEADS * splits)
            sequence = tl.sum((ends <= tile).to(tl.int32))
            skipped = (tile - tl.max(tl.where(ends <= tile, ends, 0))) * ROWS
            row, rows, position, _keys = _sequence_span(
                sequence, sequences, sequence_offsets, positions, window
            )
            row, rows, position = (
                row + skipped,
                tl.minimum(rows - skipped, ROWS),
                position + skipped,
            )
            oldest = tl.maximum(position + 1 - window, 0)
            share = tl.cdiv(position + rows - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
            result_slot = first_extra_slot + tile * (splits - 1) * ROWS
            _attend(
                (queries, attended, log_totals, split_index),
                _own_cache(kv_pool, slot, kv_head, KV_HEADS, ROTARY, KEY_DIM, CACHE),
                page_table + tl.load(table_offsets + group * sequences + sequence),
                kv_head,
                row,
                rows,
                position,
                window,
                oldest + split * share,
                tl.minimum(oldest + (split + 1) * share, position + rows),
                tl.where(split == 0, row, result_slot + (split - 1) * ROWS),
                (result_slot, splits - 1, ROWS),
                KV_HEADS,
                GQA_GROUP,
                DIM,
                PAGE_SIZE,
                BLOCK_DIM,
                ROTARY,
                KEY_DIM,
                BLOCK_QUERIES,
                BLOCK_KEYS,
            )
