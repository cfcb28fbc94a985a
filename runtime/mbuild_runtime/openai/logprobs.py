"""Writes log-probabilities in the formats of text completions and of vLLM's `prompt_logprobs`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from mbuild_runtime.openai.wire import Json, finite
from mbuild_runtime.protocol.logprob_table import Row
from mbuild_runtime.tokenizer.interface import Tokenizer

TokenText = Callable[[int], str]


def ranked(row: Row, token: int, count: int, text: TokenText) -> dict[int, Json]:
    """Returns the `count` likeliest tokens and `token`, whose rank is unknown if it is not one."""
    ranks: dict[int, int | None] = {t: rank for rank, t in enumerate(islice(row, count), 1)}
    ranks.setdefault(token, None)
    return {
        t: {"logprob": finite(row[t]), "rank": rank, "decoded_token": text(t)}
        for t, rank in ranks.items()
    }


def prompt_logprobs(
    tokens: Sequence[int], rows: Iterable[Row | None], count: int, text: TokenText
) -> Iterator[dict[int, Json] | None]:
    for token, row in zip(tokens, rows, strict=True):
        yield ranked(row, token, count, text) if row else None


def text_logprobs(
    positions: Callable[[], Iterable[tuple[int, Row | None]]],
    offsets: Iterator[int],
    count: int,
    text: TokenText,
) -> dict[str, Iterator[object]]:
    """Returns the lists of a text completion's `logprobs`. Each calls `positions` as it is read."""

    def top(token: int, row: Row) -> dict[str, float]:
        return {text(t): finite(row[t]) for t in (*islice(row, count), token)}

    return {
        "tokens": (text(token) for token, _ in positions()),
        "token_logprobs": (finite(row[token]) if row else None for token, row in positions()),
        "top_logprobs": (top(token, row) if row else None for token, row in positions()),
        "text_offset": offsets,
    }


def characters(data: bytes) -> int:
    """A character may span tokens, so this counts the bytes that start one."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def echo_offsets(tokenizer: Tokenizer | None, tokens: Iterable[int], echo: str) -> Iterator[int]:
    """Yields where each of a prompt's tokens starts in its echoed text."""
    offset = 0
    for token in tokens:
        yield offset
        if tokenizer is None:
            continue
        data = tokenizer.token_bytes(token)
        # The text has a control token's name, or a leading space, only if the client wrote it.
        if not data and echo.startswith(name := tokenizer.control_text(token), offset):
            data = name.encode()
        elif not echo.startswith(" ", offset):
            data = data.removeprefix(b" ")
        offset = min(offset + characters(data), len(echo))
