"""Guesses that the text goes on as it did the last time that it ended so."""

import bisect
from collections.abc import Mapping, Sequence

from mbuild_runtime.speculation.speculator import Guesses

_LENGTHS = (2, 3, 5, 8)
"""A guess's kind is the longest of these that its match reaches."""
_MAX_TOKENS = 11  # with the row before them, two of the CPU's tiles


class NgramProposer:
    priors: Sequence[float] = (0.2, 0.35, 0.55, 0.85)

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}
        """A character for each token, so that searching is one library call."""

    def add(self, request: int, prompt: Sequence[int]) -> None:
        self._texts[request] = "".join(map(chr, prompt))

    def extend(self, request: int, tokens: Sequence[int]) -> None:
        self._texts[request] += "".join(map(chr, tokens))

    def remove(self, request: int) -> None:
        del self._texts[request]

    def close(self) -> None:
        self._texts.clear()

    def guess(self, requests: Mapping[int, Guesses], row_cost: float, context: int) -> None:
        for request, guesses in requests.items():
            text, matched, end = self._texts[request], 0, -1
            for length in _LENGTHS:
                if len(text) <= length or (start := text.rfind(text[-length:], 0, -1)) < 0:
                    break
                matched, end = length, start + length
            sequel = text[end : end + _MAX_TOKENS] if matched else ""
            # A sequel that runs into the end is a loop.
            for i, character in enumerate((sequel * _MAX_TOKENS)[:_MAX_TOKENS]):
                guesses.add(ord(character), bisect.bisect(_LENGTHS, matched + i) - 1, row_cost)
