"""Weights for benchmarks of models that are too large to download."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from mbuild_runtime.format.tensor_file import TensorType


def random_weights(types: Mapping[str, TensorType]) -> dict[str, NDArray[np.uint8]]:
    """Returns views of one random buffer per type. Zeros would draw less power and run faster."""
    pools = {}
    for dtype, values in {
        "F8_E4M3": (torch.randn(2**20 + 1) * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
        "BF16": (torch.randn(2**20 + 1) * 0.02).bfloat16(),
        "F32": torch.full((2**20,), 0.01),
    }.items():
        size = max((kind.nbytes for kind in types.values() if kind.dtype == dtype), default=0)
        pools[dtype] = np.resize(values.view(torch.uint8).numpy(), size)
    return {name: pools[kind.dtype][: kind.nbytes] for name, kind in types.items()}
