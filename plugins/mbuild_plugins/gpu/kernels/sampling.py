"""From logits to tokens, by the rules of runtime/csrc/sampler.cpp. They keep no state."""

import triton
import triton.language as tl


@triton.jit
def mask_logits(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_of_row: tl.tensor,
    scores: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A mask has a bit for each token. A row whose mask is -1 allows them all."""
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, inside = tl.program_id(0) * VOCABULARY + token, token < VOCABULARY
    mask = tl.load(mask_of_row + tl.program_id(0))
    score = tl.load(logits + index, inside)
    if mask >= 0:
        words = tl.load(masks + mask * ((VOCABULARY + 31) // 32) + token // 32, inside, 0)
        score = tl.where((words >> (token % 32)) & 1 != 0, score, -float("inf"))
    tl.store(scores + index, score, inside)


@triton.jit
def penalize(
    scores: tl.tensor, indices: tl.tensor, changes: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """`changes` is [count, 3]: a bias, a repetition penalty, then an amount to subtract."""
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = entry < count
    score = scores + tl.load(indices + entry, inside, 0)
    value = tl.load(score, inside, 0.0) + tl.load(changes + entry * 3, inside, 0.0)
    repetition = tl.load(changes + entry * 3 + 1, inside, 1.0)
    value = tl.where(value > 0, value / repetition, value * repetition)
    tl.store(score, value - tl.load(changes + entry * 3 + 2, inside, 0.0), inside)


@triton.jit
def _best_after(
    row: tl.tensor,
    value: tl.tensor,
    after: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The token that ranks next below (value, after), and its score. Ties go to the lower id."""
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    where = tl.full((BLOCK,), VOCABULARY, tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        score = tl.load(row + token, token < VOCABULARY, 0.0)
        score = tl.where(score == score, score, float("inf"))  # so that NaN cannot hide
        lower = (token < VOCABULARY) & ((score < value) | ((score == value) & (token > after)))
        better = lower & ((score > best) | (where == VOCABULARY))
        best, where = tl.where(better, score, best), tl.where(better, token, where)
    peak = tl.max(best)
    return tl.min(tl.where(best == peak, where, VOCABULARY)), peak


@triton.jit
def _weights(
    row: tl.tensor, token: tl.tensor, best: tl.tensor, scale: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    return tl.exp((tl.load(row + token, token < VOCABULARY, -float("inf")) - best) * scale)


@triton.jit
def _survey(
    row: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    pivot: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The mass or count of the weights from `pivot` up, and the nearest weight on each side."""
    measure = tl.zeros((BLOCK,), tl.float32)
    below, above = measure, measure + 1.0
    for start in range(0, VOCABULARY, BLOCK):
        weight = _weights(row, start + tl.arange(0, BLOCK), best, scale, VOCABULARY)
        kept = weight >= pivot
        measure += tl.where(kept, weight if BY_MASS else 1.0, 0.0)
        below = tl.maximum(below, tl.where(kept, 0.0, weight))
        above = tl.minimum(above, tl.where(kept, weight, 1.0))
    return tl.sum(measure), tl.max(below), tl.min(above)


@triton.jit
def _edge(
    row: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The largest weight, not under `low`, from which the mass or count reaches `target`.

    It bisects the floats' bits and snaps to weights that occur, so it is exact with no sort.
    """
    high = low * 0.0 + 1.0
    while low < high:
        bits = (low.to(tl.int32, bitcast=True) + high.to(tl.int32, bitcast=True) + 1) >> 1
        pivot = bits.to(tl.float32, bitcast=True)
        measure, below, above = _survey(row, best, scale, pivot, BY_MASS, VOCABULARY, BLOCK)
        enough = measure >= target
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit
def draw(
    scores: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`settings` is [rows, 5]: 1 / temperature (0 is greedy), top-k, top-p, min-p, and a draw from
    [0, 1). A row whose best score is not finite gets the token -1.
    """
    row = scores + tl.program_id(0) * VOCABULARY
    settings += tl.program_id(0) * 5
    scale, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    chosen, best = _best_after(row, float("inf"), -1, VOCABULARY, BLOCK)
    if tl.abs(best) == float("inf"):
        chosen = chosen * 0 - 1
    elif scale > 0:
        least = scale * 0.0
        if top_k > 0:
            least = _edge(row, best, scale, least, top_k, False, VOCABULARY, BLOCK)
        if top_p < 1:
            mass = _survey(row, best, scale, least, True, VOCABULARY, BLOCK)[0]
            least = _edge(row, best, scale, least, top_p * mass, True, VOCABULARY, BLOCK)
        least = tl.maximum(least, tl.load(settings + 3))

        remaining = _survey(row, best, scale, least, True, VOCABULARY, BLOCK)[0]
        remaining *= tl.load(settings + 4)
        chosen = chosen * 0 - 1
        for start in range(0, VOCABULARY, BLOCK):
            token = start + tl.arange(0, BLOCK)
            weight = _weights(row, token, best, scale, VOCABULARY)
            weight = tl.where(weight >= least, weight, 0.0)
            reached = (weight > 0) & (tl.cumsum(weight) - weight <= remaining)
            chosen = tl.maximum(chosen, tl.max(tl.where(reached, token, -1)))
            remaining -= tl.sum(weight)
    tl.store(tokens + tl.program_id(0), chosen)


@triton.jit
def report(
    logits: tl.tensor,
    tokens: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills each row's span with its most likely tokens, best first, and then the chosen one."""
    first, last = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1) - 1
    if last < first:
        return
    row = logits + tl.program_id(0) * VOCABULARY
    token, best = _best_after(row, float("inf"), -1, VOCABULARY, BLOCK)
    log_total = tl.log(_survey(row, best, 1.0, 0.0, True, VOCABULARY, BLOCK)[0])
    value = best
    for entry in range(first, last):
        tl.store(ids + entry, token)
        tl.store(logprobs + entry, value - best - log_total)
        token, value = _best_after(row, value, token, VOCABULARY, BLOCK)
    chosen = tl.maximum(tl.load(tokens + tl.program_id(0)), 0)
    tl.store(ids + last, chosen)
    tl.store(logprobs + last, tl.load(row + chosen) - best - log_total)


@triton.jit
def fill_in_tokens(
    tokens: tl.tensor, sampled: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """In a step planned ahead, the token -1 - i stands for sample i of the step before."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row, row < rows, 0)
    # A failed sample's request is about to end, but its row must still index the embedding.
    tl.store(tokens + row, tl.maximum(tl.load(sampled - 1 - token, token < 0, 0), 0), token < 0)
