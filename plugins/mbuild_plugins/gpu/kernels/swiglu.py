"""SwiGLU as a kernel of its own, for a weight format whose GEMM does not apply it."""

import triton
import triton.language as tl


@triton.jit
def swiglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + row * (2 * WIDTH) + column, column < WIDTH
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    result = gate * tl.sigmoid(gate) * up
    tl.store(out + row * WIDTH + column, result.to(out.dtype.element_ty), inside)
