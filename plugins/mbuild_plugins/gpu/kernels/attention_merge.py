"""The last launch of paged attention, which merges the splits that attention.py describes."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import quantize, row_scale
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs


@triton.jit
def merge_splits(
    attended: tl.tensor,
    log_totals: tl.tensor,
    split_index: tl.tensor,
    input_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    sequence_offsets: tl.tensor,
    sequences: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Combines a row's splits by their softmax totals, and may quantize.

    The grid is (rows, blocks of heads). To quantize, a row must be one block.
    """
    let_next_kernel_start(OVERLAP)
    row, rows = tl.program_id(0), tl.load(sequence_offsets + sequences)
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    index, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    wait_for_inputs(OVERLAP)
    if row >= rows:
        return
    first, count = tl.load(split_index + row * 3), tl.load(split_index + row * 3 + 1)
    stride = tl.load(split_index + row * 3 + 2)
    merged = tl.load(attended + row * (HEADS * DIM) + index, inside, 0.0).to(tl.float32)
    peak = tl.load(log_totals + row * HEADS + head, head < HEADS, 0.0)
    total = tl.full(peak.shape, 1.0, tl.float32)
    for start in range(0, count, 8):
        for step in tl.static_range(8):  # so that several loads are in flight
            result_slot, present = first + (start + step) * stride, start + step < count
            part = tl.load(attended + result_slot * (HEADS * DIM) + index, inside & present, 0.0)
            log = tl.load(
                log_totals + result_slot * HEADS + head, (head < HEADS) & present, -float("inf")
            )
            new_peak = tl.maximum(peak, log)
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(log - new_peak)
            merged, total, peak = merged * decay + part * weight, total * decay + weight, new_peak
    merged /= total
    if out_scale is not None:
        scale = row_scale(tl.max(tl.abs(merged)), input_scale, SCALES)
        tl.store(out_scale + row, scale)
        merged /= scale
    tl.store(out + row * (HEADS * DIM) + index, quantize(merged, out.dtype.element_ty), inside)
