"""Device functions that paged attention and image attention share."""

import triton
import triton.language as tl


@triton.jit
def find_sequence(
    sequence_offsets: tl.tensor,
    sequences: tl.tensor,
    TILE: tl.constexpr,
    PADDING: tl.constexpr,
) -> tl.tensor:
    """Returns this program's sequence, by binary search.

    Sequence s starts at program sequence_offsets[s] // TILE + s * PADDING.
    """
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(sequence_offsets + middle) // TILE + middle * PADDING <= tl.program_id(0)
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def add_block(
    weighted: tl.tensor, total: tl.tensor, peak: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """Adds one block of keys to an online softmax, whose scores are in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
    return weighted, total * decay + tl.sum(weights, 1), new_peak
