"""What the direct and the TensorRT forward pass have in common."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.folder.program import Instruction


class Forward(Protocol):
    inputs: dict[str, int]
    result: int
    """These are addresses."""
    warms_up: bool
    """It must run a shape once before that can be captured."""

    def enqueue(self, bucket: Bucket) -> None: ...

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        """As `enqueue`, pausing after each slice to say what it has queued."""

    def close(self) -> None: ...
