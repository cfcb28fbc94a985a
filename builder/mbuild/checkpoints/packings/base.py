"""A stored weight, which gives any of its rows in one of the engine's formats."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16

Rows = dict[str, Tensor]
"""The same rows of each of a format's tensors, by the tensor's name in the format."""


@dataclass(frozen=True, kw_only=True)
class StoredWeight(ABC):
    name: str
    """The name of the stored tensor that holds the codes."""
    format: WeightFormat
    outputs: int
    inputs: int
    """This is 0 for a norm's weight, which is a vector."""
    slabs_per_read: ClassVar[int] = 1

    @abstractmethod
    def read(self, first: int, count: int) -> Rows:
        """Returns some outputs' rows. `first` is a multiple of 16."""

    def constants(self) -> dict[str, Tensor]:
        """Returns the format's tensors that have one value for the whole weight."""
        return {}

    def dequantized(self, first: int, count: int) -> Tensor:
        return self.dequantize(self.read(first, count))

    def dequantize(self, rows: Rows) -> Tensor:
        """Unquantized rows keep their stored type, and all others become float32."""
        if self.format is BF16:
            return rows["weight"]
        return self.format.dequantize(**rows)[:, : self.inputs]


def groups_of(size: int, group_size: int) -> int:
    """Returns how many groups cover `size` values. A group size of 0 takes them all."""
    return math.ceil(size / group_size) if group_size else 1
