"""The NumPy array types that pass between layers."""

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32] | None
"""A token bitmask, in which bit t % 32 of word t // 32 allows token t. None allows every token."""
Floats = NDArray[np.float32]
