"""Draws a token from each row of scores, in three launches that fill the GPU even for one row.

`summarize` and `shortlist` each take a row in chunks. `draw` then reads only their results and the
chunk in which its token lies.

`settings` is [rows, 5]: 1 / temperature (0 is greedy), top-k, top-p, min-p, and a draw from [0, 1).
A token's weight is its probability divided by that of the likeliest token.
"""

import triton
import triton.language as tl

_COLUMNS = tl.constexpr(32)


@triton.jit
def _chunk(
    scores: tl.tensor, chunk: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    row = scores + tl.program_id(0) * VOCABULARY
    return token, tl.load(row + token, token < VOCABULARY, -float("inf"))


@triton.jit
def _settings(settings: tl.tensor) -> tl.tensor:
    """Returns 1 / temperature, top-k, top-p, min-p, and whether they filter out any token."""
    settings += tl.program_id(0) * 5
    scale, top_k = tl.load(settings), tl.load(settings + 1)
    top_p, min_p = tl.load(settings + 2), tl.load(settings + 3)
    return scale, top_k, top_p, min_p, (scale > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))


@triton.jit
def _summaries(
    peaks: tl.tensor,
    masses: tl.tensor,
    scale: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> tl.tensor:
    """Returns the row's best score, and each chunk's best score and total weight."""
    chunk = tl.arange(0, BLOCK_CHUNKS)
    peak = tl.load(peaks + tl.program_id(0) * CHUNKS + chunk, chunk < CHUNKS, -float("inf"))
    mass = tl.load(masses + tl.program_id(0) * CHUNKS + chunk, chunk < CHUNKS, 0.0)
    best = tl.max(peak)
    return best, peak, mass * tl.exp((peak - best) * scale)


@triton.jit
def summarize(
    scores: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Writes each chunk's best score, and its total weight relative to that score."""
    _, score = _chunk(scores, tl.program_id(1), VOCABULARY, CHUNK)
    peak = tl.max(tl.where(score == score, score, float("inf")))  # so that NaN cannot hide
    weight = tl.exp((score - peak) * tl.load(settings + tl.program_id(0) * 5))
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + place, peak)
    tl.store(masses + place, tl.where(peak > -float("inf"), tl.sum(weight), 0.0))


@triton.jit
def shortlist(
    scores: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Packs the weights that the filters might keep into the start of their chunk."""
    scale, top_k, top_p, min_p, filtered = _settings(settings)
    if not filtered:
        return
    best, peak, mass = _summaries(peaks, masses, scale, CHUNKS, BLOCK_CHUNKS)
    if top_k > 0:
        # The k-th best token is no worse than the k-th best of the chunks' best tokens.
        rank = tl.sum((peak[None, :] >= peak[:, None]).to(tl.float32), 1)
        floor = tl.exp((tl.max(tl.where(rank >= top_k, peak, -float("inf"))) - best) * scale)
    else:
        # Together, the tokens under this weight have less mass than top-p discards.
        floor = tl.maximum((1 - top_p) * tl.sum(mass) / (2 * VOCABULARY), min_p)
    _, score = _chunk(scores, tl.program_id(1), VOCABULARY, CHUNK)
    weight = tl.exp((score - best) * scale)
    kept = (weight >= floor) & (weight > 0)
    place = tl.program_id(0) * CHUNKS + tl.program_id(1)
    tl.store(weights + place * CHUNK + tl.cumsum(kept.to(tl.int32)) - 1, weight, kept)
    tl.store(counts + place, tl.sum(kept.to(tl.int32)))


@triton.jit
def _measure_from(
    lists: tl.tensor, count: tl.tensor, longest: tl.tensor, pivot: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """Returns each chunk's mass or count from `pivot` up, and the nearest weights around it."""
    measure = tl.zeros((count.shape[0], _COLUMNS), tl.float32)
    below, above = measure, measure + 1.0
    for start in range(0, longest, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)[None, :]
        weight = tl.load(lists[:, None] + column, column < count[:, None], 0.0)
        kept = weight >= pivot
        measure += tl.where(kept, weight if BY_MASS else 1.0, 0.0)
        below = tl.maximum(below, tl.where(kept, 0.0, weight))
        above = tl.minimum(above, tl.where(kept, weight, 1.0))
    return tl.sum(measure, 1), tl.max(below), tl.min(above)


@triton.jit
def _threshold(
    lists: tl.tensor,
    count: tl.tensor,
    longest: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Returns the largest weight, at least `low`, from which the mass or count reaches `target`.

    It bisects the floats' bits and snaps to weights that occur, so it is exact with no sort.
    """
    high = low * 0.0 + 1.0
    while low < high:
        bits = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) >> 1
        pivot = bits.to(tl.float32, bitcast=True)
        measure, below, above = _measure_from(lists, count, longest, pivot, BY_MASS)
        enough = tl.sum(measure) >= target
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit
def _pick(weight: tl.tensor, remaining: tl.tensor) -> tl.tensor:
    """Returns the entry where the running total passes `remaining`, and what then remains."""
    index = tl.arange(0, weight.shape[0])
    before = tl.where(index > 0, tl.cumsum(weight) - weight, 0.0)
    last = tl.max(tl.where((weight > 0) & (before <= remaining), index, -1))
    # Rounding may put the first entry with any weight just past `remaining`.
    last = tl.maximum(last, tl.min(tl.where(weight > 0, index, weight.shape[0] - 1)))
    return last, remaining - tl.sum(tl.where(index == last, before, 0.0))


@triton.jit
def draw(
    scores: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
) -> None:
    """Draws a token, or -1 if the best score is not finite. Greedy ties take the lower id."""
    scale, top_k, top_p, min_p, filtered = _settings(settings)
    best, peak, mass = _summaries(peaks, masses, scale, CHUNKS, BLOCK_CHUNKS)
    chunk = tl.arange(0, BLOCK_CHUNKS)
    if tl.abs(best) == float("inf"):
        chosen = tl.program_id(0) * 0 - 1
    elif scale == 0:
        first = tl.min(tl.where(peak == best, chunk, CHUNKS))
        token, score = _chunk(scores, first, VOCABULARY, CHUNK)
        chosen = tl.min(tl.where(score == best, token, VOCABULARY))
    else:
        min_weight = scale * 0.0
        if filtered:
            place = tl.program_id(0) * CHUNKS + chunk
            lists, count = weights + place * CHUNK, tl.load(counts + place, chunk < CHUNKS, 0)
            longest = tl.max(count)
            if top_k > 0:
                min_weight = _threshold(lists, count, longest, min_weight, top_k, False)
                mass = _measure_from(lists, count, longest, min_weight, True)[0]
            if top_p < 1:
                min_weight = _threshold(
                    lists, count, longest, min_weight, top_p * tl.sum(mass), True
                )
            min_weight = tl.maximum(min_weight, min_p)
            mass = _measure_from(lists, count, longest, min_weight, True)[0]
        uniform = tl.load(settings + tl.program_id(0) * 5 + 4)
        first, remaining = _pick(mass, uniform * tl.sum(mass))
        token, score = _chunk(scores, first, VOCABULARY, CHUNK)
        weight = tl.exp((score - best) * scale)
        chosen = first * CHUNK + _pick(tl.where(weight >= min_weight, weight, 0.0), remaining)[0]
    tl.store(tokens + tl.program_id(0), chosen)
