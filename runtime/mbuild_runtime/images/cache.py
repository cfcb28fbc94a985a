"""Images' embeddings by content, within a bound. Those of an open request are never dropped."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from mbuild_runtime import _core
from mbuild_runtime.utils.arrays import Floats

_REMEMBERED_NAMES = 2**16


@dataclass
class _Entry:
    cells: int
    users: int = 0
    embeddings: Floats | None = None


class EmbeddingCache:
    def __init__(self, capacity: int) -> None:
        """`capacity` counts cells."""
        self._capacity, self._stored, self._held = capacity, 0, 0
        self._entries: dict[bytes, _Entry] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()

    def hold(self, cells: Mapping[bytes, int]) -> bool:
        """Keeps room for all of these images, or else for none."""
        fresh = (key for key in cells if key not in self._entries or key in self._idle)
        if (held := self._held + sum(cells[key] for key in fresh)) > self._capacity:
            return False
        self._held = held
        for key, size in cells.items():
            if key not in self._entries:
                self._entries[key] = _Entry(size)
                self._stored += size
            self._entries[key].users += 1
            self._idle.pop(key, None)
        while self._stored > self._capacity:
            self._stored -= self._entries.pop(self._idle.popitem(last=False)[0]).cells
        return True

    def release(self, key: bytes) -> None:
        entry = self._entries[key]
        entry.users -= 1
        if entry.users == 0:
            self._held -= entry.cells
            if entry.embeddings is None:
                self._stored -= self._entries.pop(key).cells
            else:
                self._idle[key] = None

    def lacks(self, key: bytes) -> bool:
        """Room is held for it, and it is not yet encoded."""
        return key in self._entries and self._entries[key].embeddings is None

    def put(self, key: bytes, embeddings: Floats) -> None:
        if key in self._entries:
            self._entries[key].embeddings = embeddings

    def get(self, key: bytes) -> Floats:
        embeddings = self._entries[key].embeddings
        assert embeddings is not None
        return embeddings


class ImageNames:
    """Gives each image a token of its own, by which the prefix cache tells it from the others."""

    def __init__(self) -> None:
        self._numbers: OrderedDict[bytes, int] = OrderedDict()
        self._next = itertools.count()

    def token(self, key: bytes) -> int:
        """Tokens repeat after 2^30 uses, so one is retired at half that age, and its pages die."""
        now, number = next(self._next), self._numbers.pop(key, None)
        self._numbers[key] = now if number is None or now - number > 2**29 else number
        if len(self._numbers) > _REMEMBERED_NAMES:
            self._numbers.popitem(last=False)
        return _core.IMAGE_TOKEN + self._numbers[key] % _core.IMAGE_TOKEN
