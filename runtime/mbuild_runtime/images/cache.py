"""The cache of image embeddings, and the token ids that identify images in the prefix cache."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from cachetools import LRUCache

from mbuild_runtime import _core
from mbuild_runtime.utils.arrays import Floats

_MAX_IMAGE_IDS = 2**16
_MAX_ID_AGE = 2**29


@dataclass
class _Entry:
    cells: int
    pins: int = 0
    embeddings: Floats | None = None


class EmbeddingCache:
    """Keeps embeddings by image key, up to `capacity` cells. A pinned image is never evicted."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._pinned_cells = capacity, 0
        self._pinned: dict[bytes, _Entry] = {}
        self._unpinned: LRUCache[bytes, _Entry] = LRUCache(capacity, lambda entry: entry.cells)

    def pin(self, cells: Mapping[bytes, int]) -> bool:
        """Reserves room for all of these images. Returns False, changing nothing, if it cannot."""
        needed = sum(size for key, size in cells.items() if key not in self._pinned)
        if self._pinned_cells + needed > self._capacity:
            return False
        self._pinned_cells += needed
        for key, size in cells.items():
            if key not in self._pinned:
                self._pinned[key] = self._unpinned.pop(key, _Entry(size))
            self._pinned[key].pins += 1
        while self._pinned_cells + self._unpinned.currsize > self._capacity:
            self._unpinned.popitem()
        return True

    def unpin(self, key: bytes) -> None:
        entry = self._pinned[key]
        entry.pins -= 1
        if entry.pins == 0:
            del self._pinned[key]
            self._pinned_cells -= entry.cells
            if entry.embeddings is not None:
                self._unpinned[key] = entry

    def is_pending(self, key: bytes) -> bool:
        """Returns whether the image is pinned and not yet encoded."""
        return key in self._pinned and self._pinned[key].embeddings is None

    def put(self, key: bytes, embeddings: Floats) -> None:
        """Stores an image's embeddings, unless no request pins it any more."""
        if key in self._pinned:
            self._pinned[key].embeddings = embeddings

    def get(self, key: bytes) -> Floats:
        embeddings = self._pinned[key].embeddings
        assert embeddings is not None
        return embeddings


class ImageTokenIds:
    """Gives each distinct image its own token id, so that the prefix cache tells images apart."""

    def __init__(self) -> None:
        self._numbers: LRUCache[bytes, int] = LRUCache(_MAX_IMAGE_IDS)
        self._calls = itertools.count()

    def get(self, key: bytes) -> int:
        # Ids wrap around after 2^30 calls. An image gets a new id at half that age, so that the
        # pages cached under the old id are evicted before another image takes it.
        now, number = next(self._calls), self._numbers.get(key)
        if number is None or now - number > _MAX_ID_AGE:
            number = self._numbers[key] = now
        return _core.IMAGE_TOKEN + number % _core.IMAGE_TOKEN
