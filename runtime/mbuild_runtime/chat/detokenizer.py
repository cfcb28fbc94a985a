"""Decodes a reply's text incrementally, and detects its stop strings."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Releases text only once it is final: whole characters, and never part of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.may_stop = True
        """While this is false, a stop string that ends is ordinary text."""
        self.stop: str | None = None
        """The stop string that ended the text."""

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def add(self, data: bytes, *, last: bool) -> str:
        text = self._held + self._decoder.decode(data, last)
        if self._stops and self.may_stop and (ends := self._stop_ends(text)):
            self.stop = stop = min(ends, key=ends.__getitem__)
            return text[: ends[stop] - (0 if self._include_stop else len(stop))]
        safe = len(text) if last else self._partial_stop_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _stop_ends(self, text: str) -> dict[str, int]:
        """Returns where each stop string first ends, if it ends in the newly decoded text."""
        starts = {s: text.find(s, max(len(self._held) - len(s) + 1, 0)) for s in self._stops}
        return {stop: start + len(stop) for stop, start in starts.items() if start >= 0}

    def _partial_stop_start(self, text: str) -> int:
        """Returns where the first suffix that could grow into a stop string starts."""
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
