"""Steps are padded to a few shapes, so that each can be replayed as a CUDA graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from mbuild_plugins.gpu.launch import MAX_SEQUENCES, Array, power_of_two

_SEQUENCES = tuple(2**n for n in range(MAX_SEQUENCES.bit_length()))
_ROWS = (*_SEQUENCES[:9], 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
MAX_BATCH_TOKENS = _ROWS[-1]


@dataclass(frozen=True)
class Bucket:
    """It has as many rows as sequences only if each has one row, which attention relies on."""

    rows: int
    sequences: int
    """Also the number of sampled rows."""

    @classmethod
    def of(cls, rows: int, sequences: int, samples: int) -> Self:
        padded = power_of_two(max(sequences, samples))
        if rows == sequences:
            return cls(padded, padded)
        return cls(next(size for size in _ROWS if size >= rows and size > padded), padded)

    @classmethod
    def largest(cls, rows: int, sequences: int) -> Self:
        sequences = min(rows, sequences)
        return cls.of(max(rows, sequences + 1), sequences, sequences)

    def and_smaller(self) -> Iterator["Bucket"]:
        for sequences in _SEQUENCES:
            for rows in _ROWS:
                if sequences <= min(rows, self.sequences) and rows <= self.rows:
                    yield Bucket(rows, sequences)


class Layout(Protocol):
    """The shapes that a program runs in, and where its step arrays are."""

    largest: Bucket

    def buckets(self) -> Iterator[Bucket]:
        """All of them, from the smallest on."""

    def arrays(self, bucket: Bucket) -> dict[str, Array]: ...

    def counts(self, bucket: Bucket) -> dict[str, int]:
        """The values of the launches' symbols that are not addresses."""


LARGEST = Bucket(MAX_BATCH_TOKENS, MAX_SEQUENCES)
