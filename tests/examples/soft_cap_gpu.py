"""The GPU kernel and launcher of the example op in soft_cap.py."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.launch import Tactic, power_of_two


@triton.jit
def soft_cap(x, out, cap, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    index, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    values = tl.load(x + index, inside, 0.0).to(tl.float32)
    tanh = 2 * tl.sigmoid(2 * values / cap) - 1
    tl.store(out + index, (cap * tanh).to(out.dtype.element_ty), inside)


def launcher(call):
    rows, width = call.tensors["x"].shape
    launch = call.config.launch(
        "soft_cap_gpu.soft_cap",
        (rows,),
        x=call.tensors["x"],
        out=call.tensors["out"],
        cap=float(call.attributes["cap"]),
        WIDTH=width,
        BLOCK=power_of_two(width),
    )
    return [Tactic("only", (launch,))]
