"""Programmatic dependent launch: from sm90 on, a kernel may start while the one before it runs.

Until it has called `wait_for_inputs`, a kernel may read only weights and the step's arrays, and may
write nothing. Every program must call it, because the next kernel waits for this one alone.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc


@triton.jit
def let_next_kernel_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc.gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc.gdc_wait()
