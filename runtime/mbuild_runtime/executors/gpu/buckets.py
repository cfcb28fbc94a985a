"""Buckets: the few shapes that steps are padded to, so that each replays as one CUDA graph."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from mbuild_plugins.gpu.launch import MAX_SEQUENCES, Array, power_of_two

_SEQUENCES = tuple(2**n for n in range(MAX_SEQUENCES.bit_length()))
_ROWS = (*_SEQUENCES[:9], 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
MAX_BATCH_TOKENS = _ROWS[-1]


@dataclass(frozen=True)
class Bucket:
    """The padded numbers of tokens and sequences in a step.

    The two are equal only if every sequence has exactly one token, which attention relies on.
    """

    rows: int
    """The number of tokens."""
    sequences: int
    """The number of sequences, which is also the number of rows of logits."""

    @classmethod
    def of(cls, rows: int, sequences: int, samples: int) -> Self:
        """Returns the smallest bucket that holds a step of this size."""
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
    """Gives the buckets that a program runs in, and the addresses of its step arrays."""

    largest: Bucket

    def buckets(self) -> Iterator[Bucket]:
        """Yields every bucket, smallest first."""

    def arrays(self, bucket: Bucket) -> dict[str, Array]: ...

    def counts(self, bucket: Bucket) -> dict[str, int]:
        """Returns the values of the launches' symbols that are not addresses."""


LARGEST = Bucket(MAX_BATCH_TOKENS, MAX_SEQUENCES)
