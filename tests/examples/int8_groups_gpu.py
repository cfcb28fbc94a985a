"""The GPU kernel and launcher of the example format in int8_groups.py, written for clarity only."""

import triton
import triton.language as tl

from examples.int8_groups import GROUP_SIZE
from mbuild_plugins.gpu.launch import Tactic, power_of_two


@triton.jit
def gemm(
    x,
    weight,
    scale,
    out,
    outputs,
    inputs,
    GROUP_SIZE: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
):
    """Each program multiplies one row by the whole weight."""
    row, output, column = tl.program_id(0), tl.arange(0, BLOCK_OUTPUTS), tl.arange(0, BLOCK_INPUTS)
    index = output[:, None] * inputs + column[None, :]
    inside = (output < outputs)[:, None] & (column < inputs)[None, :]
    weights = tl.load(weight + index, inside, 0) * tl.load(scale + index // GROUP_SIZE, inside, 0.0)
    values = tl.load(x + row * inputs + column, column < inputs, 0.0).to(tl.float32)
    sums = tl.sum(weights * values[None, :], 1)
    tl.store(out + row * outputs + output, sums.to(out.dtype.element_ty), output < outputs)


def launcher(call):
    outputs, inputs = call.tensors["weight"].shape
    launch = call.config.launch(
        "int8_groups_gpu.gemm",
        (call.tensors["x"].shape[0],),
        **{name: call.tensors[name] for name in ("x", "weight", "scale", "out")},
        outputs=outputs,
        inputs=inputs,
        GROUP_SIZE=GROUP_SIZE,
        BLOCK_OUTPUTS=power_of_two(outputs),
        BLOCK_INPUTS=power_of_two(inputs),
    )
    return [Tactic("only", (launch,))]
