"""Computes the token masks of a batch, on llguidance's thread pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from mbuild_runtime.grammar.matcher import GrammarMatcher
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Mask

_MAX_THREADS = 8


class MaskFiller:
    """Starts no thread and imports no llguidance until a request has a grammar."""

    def __init__(self) -> None:
        self._background = ThreadPoolExecutor(1, "mbuild-masks")
        self._pool: Any = None

    def fill(self, matchers: Sequence[GrammarMatcher | None]) -> list[Mask]:
        """Returns the next token's mask for each matcher, and None for each None.

        A matcher that fails gets no mask and sets its own `error`. The others are not affected.
        """
        masks: list[Mask] = [None] * len(matchers)
        if not any(matchers):
            return masks
        from llguidance import LLExecutor
        from llguidance.numpy import fill_next_token_bitmask_par

        if self._pool is None:
            self._pool = LLExecutor(min(host.usable_threads(), _MAX_THREADS))
        active = {index: matcher for index, matcher in enumerate(matchers) if matcher}
        words = next(iter(active.values())).mask_words
        bitmask = np.empty((len(active), words), np.int32)
        rows = [(matcher.catch_up(), row) for row, matcher in enumerate(active.values())]
        fill_next_token_bitmask_par(self._pool, rows, bitmask)
        for (index, matcher), mask in zip(active.items(), bitmask, strict=True):
            matcher.check()
            if matcher.error is None:
                masks[index] = mask
        return masks

    def fill_in_background(
        self, matchers: Sequence[GrammarMatcher | None]
    ) -> Callable[[], list[Mask]]:
        """Starts `fill` on another thread, and returns a function that waits for its masks."""
        if not any(matchers):
            return lambda: [None] * len(matchers)
        return self._background.submit(self.fill, matchers).result

    def close(self) -> None:
        self._background.shutdown()
        self._pool = None
