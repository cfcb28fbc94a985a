"""Decodes a reply's text incrementally, and detects its stop strings."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Releases text only once it is final: whole characters, and never part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def add(self, data: bytes, *, last: bool) -> str:
        text = self._held + self._decoder.decode(data, last)
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if last else self._partial_stop_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _partial_stop_start(self, text: str) -> int:
        """Returns where the first suffix that could grow into a stop string starts."""
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
