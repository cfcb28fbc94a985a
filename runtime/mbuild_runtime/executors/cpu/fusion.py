"""Fuses a program's instructions where the CPU kernels can, which changes no bit of the result."""

from dataclasses import replace

from mbuild_plugins import panels
from mbuild_plugins.schemas import SWIGLU
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.grouped import GROUPED_FORMATS
from mbuild_runtime.format.program import Instruction, Program

_CAN_GATE = {
    each.op_name
    for each in (
        *GROUPED_FORMATS.values(),
        *(WEIGHT_FORMATS[name] for name in ("bf16", "fp8", "fp8_static")),
    )
}


def fuse_swiglu(program: Program) -> Program:
    """Lets each GEMM apply the SwiGLU that follows it, so that its wide result is never written."""
    fused: list[Instruction] = []
    for each in program.instructions:
        if (
            each.op == SWIGLU.name
            and (gemm := fused[-1]).op in _CAN_GATE
            and gemm.buffers[1] == each.buffers[0]
            and program.buffers[each.buffers[1]].width % panels.WIDTH == 0
        ):
            buffers, attributes = [gemm.buffers[0], each.buffers[1]], gemm.attributes | {"gated": 1}
            fused[-1] = replace(gemm, buffers=buffers, attributes=attributes, outputs=each.outputs)
        else:
            fused.append(each)
    return replace(program, instructions=fused)
