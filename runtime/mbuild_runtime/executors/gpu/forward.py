"""The interface that the direct and the TensorRT forward pass share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.format.program import Instruction


class Forward(Protocol):
    inputs: dict[str, int]
    outputs: dict[str, int]
    """The addresses of the program's inputs and outputs, by their names in the graph."""
    result: int
    """The address of the first output."""

    def prepare(self, bucket: Bucket) -> Callable[[], None]:
        """Returns a function that queues the pass, for capture. This may run the pass once."""

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        """Queues the pass a slice at a time, and yields the instructions of each slice."""

    def close(self) -> None: ...
