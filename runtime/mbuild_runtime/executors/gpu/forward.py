"""What the direct and the TensorRT forward pass have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.format.program import Instruction


class Forward(Protocol):
    inputs: dict[str, int]
    result: int
    """These are addresses."""

    def prepare(self, bucket: Bucket) -> Callable[[], None]:
        """Returns a function that queues the pass, for capture. This may run the pass once."""

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        """Queues the pass, pausing after each slice to say what it has queued."""

    def close(self) -> None: ...
