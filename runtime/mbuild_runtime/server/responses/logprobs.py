"""The log-probabilities of a response's text, without those of its reasoning and calls."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from mbuild_runtime.engine.job import Job
from mbuild_runtime.openai import wire
from mbuild_runtime.protocol.logprob_table import LogprobTable, Row
from mbuild_runtime.protocol.results import Delta, Result
from mbuild_runtime.server.blocks.reply import thinking_flags
from mbuild_runtime.server.dialect import Json
from mbuild_runtime.tokenizer.interface import Tokenizer


class TextLogprobs:
    """Holds the tokens of each text block. It stays empty unless the request asks for them."""

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._job, self._tokenizer = job, tokenizer
        self._tokens: dict[int, list[int]] = defaultdict(list)
        self._rows: dict[int, LogprobTable] = defaultdict(LogprobTable)
        self._held: list[tuple[int, Row]] = []

    def hold(self, delta: Delta) -> None:
        """Keeps a delta's tokens until their text is sent, which may wait for a later token."""
        if delta.text or not (delta.reasoning_content or delta.tool_calls):
            pairs = zip(delta.token_ids, delta.logprobs or (), strict=True)
            self._held += (pair for pair in pairs if self._tokenizer.token_bytes(pair[0]))
        else:
            self._held.clear()

    def release(self, block: int) -> list[Json]:
        """Adds the held tokens to a block, and returns their entries for its delta event."""
        if not self._held:
            return []
        held, self._held = self._held, []
        for token, row in held:
            self._add(block, token, row)
        return list(self._entries(held, with_bytes=False))

    def add_result(self, block: int, result: Result) -> None:
        """Notes a whole reply's text tokens. They end where a stop string or a call starts."""
        if not result.logprobs:
            return
        is_trimmed = result.tool_calls or result.stop_reason
        remaining = len(result.text.encode()) if is_trimmed else math.inf
        flags = thinking_flags(self._job, result.token_ids)
        for token, row, thinking in zip(result.token_ids, result.logprobs, flags, strict=True):
            if remaining > 0 and not thinking and (data := self._tokenizer.token_bytes(token)):
                self._add(block, token, row)
                remaining -= len(data)

    def entries(self, block: int, *, with_bytes: bool) -> Iterator[Json]:
        """Returns the entries that a block has now. They are computed as they are read."""
        pairs = zip(self._tokens[block][:], self._rows[block], strict=False)
        return self._entries(pairs, with_bytes=with_bytes)

    def _add(self, block: int, token: int, row: Row) -> None:
        self._tokens[block].append(token)
        self._rows[block].append(row)

    def _entries(self, pairs: Iterable[tuple[int, Row]], *, with_bytes: bool) -> Iterator[Json]:
        def entry(token: int, row: Row) -> Json:
            text = wire.token_text(self._tokenizer, token)
            data = {"bytes": list(self._tokenizer.token_bytes(token))} if with_bytes else {}
            return {"token": text, "logprob": wire.finite(row[token]), **data}

        for token, row in pairs:
            likeliest = [entry(other, row) for other in islice(row, self._job.params.logprobs)]
            yield entry(token, row) | {"top_logprobs": likeliest}
