"""Sampling kernels that run before and after the draw. They match runtime/csrc/sampler.cpp."""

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
    """Applies grammar masks, which have a bit for each token. Mask -1 allows every token."""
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
    """Applies `changes`, [count, 3]: a bias, a repetition penalty, and an amount to subtract."""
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
    """Returns the token and score that rank next below (value, after). Lower ids win ties."""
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
def report(
    logits: tl.tensor,
    tokens: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a row's top log-probabilities, best first, and then that of the chosen token."""
    first, last = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1) - 1
    if last < first:
        return
    row = logits + tl.program_id(0) * VOCABULARY
    token, best = _best_after(row, float("inf"), -1, VOCABULARY, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(row + column, column < VOCABULARY, -float("inf")) - best)
    log_total = tl.log(tl.sum(total))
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
    """In a step that was planned ahead, replaces token -1 - i with the last step's sample i."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row, row < rows, 0)
    # A failed sample's request is about to end, but its row must still index the embedding.
    tl.store(tokens + row, tl.maximum(tl.load(sampled - 1 - token, token < 0, 0), 0), token < 0)
