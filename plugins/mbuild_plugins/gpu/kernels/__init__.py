"""GPU kernels in the Triton language. `launchers` chooses their grids, tiles and arguments.

No program reads what another program of the same launch writes, and none uses atomics. When a
launcher passes None for a pointer, the code that uses it is compiled out. A row is one token of the
step, or one patch of an image.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""True under Triton's interpreter, where a plain version of some inline PTX is faster."""
