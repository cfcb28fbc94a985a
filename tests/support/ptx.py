"""Runs the kernels' inline PTX under Triton's interpreter, from the text that ptxas is given.

It knows only the instructions that they use, as the PTX ISA defines them, and fails on any other.
"""

import re
from functools import cache, reduce

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


def _lop3(a, b, c, table):
    """Bit 4a + 2b + c of the table is the result for those three input bits."""
    if table == 0xEA:  # the commonest, for speed
        return a & b | c
    terms = [
        (a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c)
        for n in range(8)
        if table >> n & 1
    ]
    return reduce(np.bitwise_or, terms)


def _prmt(a, b, selector):
    assert not np.any(selector & 0x8888), "copying a byte's sign is not modelled"
    pool = a.astype(np.uint64) | b.astype(np.uint64) << 32
    chosen = ((pool >> 8 * (selector >> 4 * n & 7) & 0xFF) << 8 * n for n in range(4))
    return reduce(np.bitwise_or, chosen).astype(np.uint32)


def _fma_of_pairs(*words):
    """A product of BF16 values is exact in float32, and so are the sums that the kernels make."""
    a, b, c = (each[..., None].view(ml_dtypes.bfloat16).astype(np.float32) for each in words)
    return (a * b + c).astype(ml_dtypes.bfloat16).view(np.uint32)[..., 0]


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.bf16x2": _fma_of_pairs,
}


@cache
def _parsed(text):
    lines = (line.split(None, 1) for line in text.strip("{} ").split(";") if line.strip())
    return [(name, re.split(r",\s*", rest.strip())) for name, rest in lines if name != ".reg"]


def run(text, outputs, *inputs):
    """Runs the text on arrays of 32-bit registers, and returns the first `outputs` operands."""
    registers = {f"${outputs + n}": each for n, each in enumerate(inputs)}
    for name, (result, *operands) in _parsed(text):
        values = [
            np.array([int(each, 0)], np.uint32) if each[0].isdigit() else registers[each]
            for each in operands
        ]
        registers[result] = _INSTRUCTIONS[name](*values)
    return [registers[f"${n}"] for n in range(outputs)]


def inline_asm_elementwise(text, constraints, arguments, dtype, is_pure, pack):
    """Takes the place of Triton's, for operands of which `pack` elements fill one register."""
    text, shape = getattr(text, "value", text), arguments[0].handle.data.shape
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    assert constraints.count("=") == len(dtypes) == constraints.count(",") + 1 - len(arguments)
    operand_types = (*dtypes, *(each.dtype for each in arguments))
    assert all(each.primitive_bitwidth * pack == 32 for each in operand_types)
    words = [np.ascontiguousarray(each.handle.data).ravel().view(np.uint32) for each in arguments]
    results = tuple(
        tl.tensor(
            TensorHandle(result.view(interpreter._get_np_dtype(kind)).reshape(shape), kind),
            tl.block_type(kind, list(shape)) if arguments[0].type.is_block() else kind,
        )
        for result, kind in zip(run(text, len(dtypes), *words), dtypes, strict=True)
    )
    return results if isinstance(dtype, tuple) else results[0]
