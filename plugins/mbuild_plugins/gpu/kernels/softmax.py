"""What both attention ops share."""

import triton
import triton.language as tl


@triton.jit
def owner(
    sequence_offsets: tl.tensor,
    sequences: tl.tensor,
    TILE: tl.constexpr,
    SPARE: tl.constexpr,
) -> tl.tensor:
    """This program's sequence, where sequence s starts at program offset // TILE + s * SPARE."""
    low, high = sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(sequence_offsets + middle) // TILE + middle * SPARE <= tl.program_id(0)
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def rotated(
    heads: tl.tensor, inside: tl.tensor, rotary: tl.tensor, channel: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    low = channel < DIM // 2
    own = tl.load(heads + channel, inside, 0.0).to(tl.float32)
    partner = tl.load(heads + (channel + DIM // 2) % DIM, inside, 0.0).to(tl.float32)
    cos = tl.load(rotary + channel % (DIM // 2))
    sin = tl.load(rotary + DIM // 2 + channel % (DIM // 2))
    return own * cos + tl.where(low, -partner, partner) * sin


@triton.jit
def add_block(
    weighted: tl.tensor, total: tl.tensor, peak: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """One step of online softmax, in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = tl.dot(weights.to(tl.bfloat16), values, weighted * decay[:, None])
    return weighted, total * decay + tl.sum(weights, 1), new_peak
