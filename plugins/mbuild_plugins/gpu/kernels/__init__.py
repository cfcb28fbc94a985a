"""Kernels in the Triton language. `launchers` gives each its grid, tiles and arguments.

No program reads what another in the same launch writes, and none uses atomics. A pointer that a
launcher passes as None removes the code that uses it.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Triton's interpreter cannot run inline PTX, so each use of it has a plain twin."""
