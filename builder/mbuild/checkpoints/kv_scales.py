"""Folds a checkpoint's scales for an FP8 KV cache into the attention's weights.

The cache should hold K / k_scale and V / v_scale. So the key and value projections are divided by
their scales, and the query and output projections are multiplied by them, which cancels that. No
kernel then needs to know the scales.

Each scale is first rounded up to a power of two, so that folding it changes no bit of a mantissa.
FP8 is a floating-point type: a scale sets the range that the cache covers, and not its precision.
"""

import math
from dataclasses import dataclass

from mbuild.checkpoints.stream import Rescaling
from mbuild.checkpoints.tensors import read_tensor
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

_MAX_EXPONENT = 32


@dataclass(frozen=True)
class KvScales:
    """One layer's scales."""

    key: float = 1.0
    value: float = 1.0

    @classmethod
    def read(cls, key: StoredTensor | None, value: StoredTensor | None) -> "KvScales":
        return cls(_power_of_two(key), _power_of_two(value))

    def rescaling(self, module: str, part: int) -> Rescaling:
        """`module` is one of the layer's, such as `qkv`, and `part` counts its projections."""
        if module == "qkv":
            return Rescaling(outputs=(self.key, 1 / self.key, 1 / self.value)[part])
        return Rescaling(inputs=1 / self.value) if module == "out" else Rescaling()


def _power_of_two(stored: StoredTensor | None) -> float:
    """Where each head has a scale, the largest covers them all."""
    if stored is None:
        return 1.0
    scale = read_tensor(stored).max().item()
    if not 2.0**-_MAX_EXPONENT <= scale <= 2.0**_MAX_EXPONENT:
        raise MbuildError(
            f"the scale {stored.name} is {scale:g}, which no FP8 cache can use: "
            "compile without --kv-dtype fp8"
        )
    return 2.0 ** math.ceil(math.log2(scale))
