"""Loads and converts one tile of a weight that has a scale for each group of inputs.

unpack.py describes the layouts. `CODES` is a key of `CODES` in weight_formats/grouped.py, `SCALE`
is the scales' type, and a `GROUP` of 0 is the whole row. A tile has the weight's rows `output`, and
`DEPTH` inputs from `start`, which is a multiple of `DEPTH`. `WHOLE` promises that those all exist.

Triton converts a tile in the registers that the tensor cores read only if it is computed from loads
and constants alone. A `tl.arange` or broadcast scalar in its values sends it through shared memory.
"""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.codes import (
    BYTE_BIAS,
    E2M1_FACTOR,
    FP8_FACTOR,
    INT4_BIAS,
    INT8_BIAS,
    add_pairs,
    byte_in_float32,
    center_int4,
    fp8_in_float16,
    multiply_pairs,
    unpack_codes,
)
from mbuild_plugins.gpu.kernels.fp8 import dequantize
from mbuild_plugins.panels import WIDTH

_PANEL_WIDTH = tl.constexpr(WIDTH)
_E2M1_HEADROOM = tl.constexpr(2.0**8)
"""NVFP4's scales undo all of `E2M1_FACTOR` but this, or the largest would overflow."""


@triton.jit
def _field(
    words: tl.tensor,
    INDEX: tl.constexpr,
    TYPE: tl.constexpr,
    TIMES: tl.constexpr = 1.0,
    PLUS: tl.constexpr = 0.0,
) -> tl.tensor:
    """Returns one `TYPE` of each word in float32. Bytes take `TIMES`, and integers `PLUS` too."""
    if TYPE == "F32":
        values = words.to(tl.float32, bitcast=True)
    elif TYPE == "BF16":
        values = (words >> 16 * INDEX << 16).to(tl.float32, bitcast=True)
    elif TYPE == "F16":
        values = (words >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "U8":
        values = byte_in_float32(words, INDEX) * TIMES + (PLUS - BYTE_BIAS * TIMES)
    else:
        halves = fp8_in_float16(words << 8 * (1 - INDEX % 2))
        values = _field(halves, INDEX // 2, "F16") * (TIMES / FP8_FACTOR)
    return values


@triton.jit
def _shifted_if(words: tl.tensor, BITS: tl.constexpr, condition: tl.tensor) -> tl.tensor:
    """Unlike `tl.where`, this does not broadcast the condition."""
    shifted = words >> BITS
    if condition:
        words = shifted
    return words


@triton.jit
def load_groups(
    words: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    TYPE: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
    TIMES: tl.constexpr = 1.0,
    PLUS: tl.constexpr = 0.0,
) -> tl.tensor:
    """Returns a tile's scales or zero points, as float32 [outputs, groups]."""
    BITS: tl.constexpr = 32 if TYPE == "F32" else 16 if TYPE == "F16" or TYPE == "BF16" else 8
    PER_WORD: tl.constexpr = 32 // BITS
    GROUPS: tl.constexpr = DEPTH // GROUP if GROUP > 0 and GROUP < DEPTH else 1
    FIELDS: tl.constexpr = min(PER_WORD, GROUPS)
    if GROUP:
        first, row_words = start // GROUP, tl.cdiv(inputs, GROUP * PER_WORD)
    else:
        first, row_words = 0, 1
    word = (first // PER_WORD + tl.arange(0, GROUPS // FIELDS))[None, :]
    row = output // _PANEL_WIDTH * row_words * _PANEL_WIDTH + output % _PANEL_WIDTH
    places = words + row[:, None] + word * _PANEL_WIDTH
    packed = tl.load(places) if WHOLE else tl.load(places, word < row_words, 0)
    if GROUP > 0 and FIELDS * BITS <= 16:
        packed = _shifted_if(packed, 16, (first * BITS & 16) != 0)
    if GROUP > 0 and FIELDS * BITS == 8:
        packed = _shifted_if(packed, 8, (first & 1) != 0)

    fields = _field(packed, 0, TYPE, TIMES, PLUS)
    if FIELDS == 2:
        fields = tl.join(fields, _field(packed, 1, TYPE, TIMES, PLUS))
    elif FIELDS == 4:
        odd = tl.join(_field(packed, 1, TYPE, TIMES, PLUS), _field(packed, 3, TYPE, TIMES, PLUS))
        fields = tl.join(tl.join(fields, _field(packed, 2, TYPE, TIMES, PLUS)), odd)
    return fields.reshape(output.shape[0], GROUPS)


@triton.jit
def _for_each_input(groups: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    OUTPUTS: tl.constexpr = groups.shape[0]
    GROUPS: tl.constexpr = groups.shape[1]
    repeated = groups.to(tl.bfloat16)[:, :, None].broadcast_to(OUTPUTS, GROUPS, DEPTH // GROUPS)
    return repeated.reshape(OUTPUTS, DEPTH)


@triton.jit
def load_fp8_codes(
    weight: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    column = tl.arange(0, DEPTH)[None, :]
    places = weight + output.to(tl.int64)[:, None] * inputs + column + start
    return tl.load(places) if WHOLE else tl.load(places, column < inputs - start, 0.0)


@triton.jit
def _load_halfwords(
    weight: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    FIELDS: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Shared memory gets the shape of the panels, in which `ldmatrix` meets no bank conflict."""
    OUTPUTS: tl.constexpr = output.shape[0]
    RUN: tl.constexpr = 8 * FIELDS
    runs, first = tl.cdiv(inputs, 32) * (32 // RUN), start // RUN
    row = output.reshape(OUTPUTS // _PANEL_WIDTH, 1, _PANEL_WIDTH, 1).to(tl.int64)
    run = tl.arange(0, DEPTH // RUN)[None, :, None, None]
    place = (row // _PANEL_WIDTH * runs + run) * _PANEL_WIDTH + row % _PANEL_WIDTH
    places = weight + place * 8 + tl.arange(0, 8)[None, None, None, :] + first * (8 * _PANEL_WIDTH)
    halfwords = tl.load(places) if WHOLE else tl.load(places, run < runs - first, 0.0)
    return halfwords.permute(0, 2, 1, 3).reshape(OUTPUTS, DEPTH // FIELDS)


@triton.jit
def load_weights(
    weight: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    output: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    CODES: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Returns a tile as BF16 [outputs, DEPTH], without the factor of `load_output_scales`.

    Past the row's end the weights are finite, but need not be zero.
    """
    if CODES == "fp8":
        codes = load_fp8_codes(weight, output, start, inputs, DEPTH, WHOLE)
        values = dequantize(codes, tl.bfloat16)
    else:
        FIELDS: tl.constexpr = 2 if CODES == "int8" else 4
        codes = _load_halfwords(weight, output, start, inputs, FIELDS, DEPTH, WHOLE)
        values = unpack_codes(codes, CODES)
    if zero_point is not None:
        STEP: tl.constexpr = -0.125 if CODES == "int4" else -1.0
        BIAS: tl.constexpr = -INT4_BIAS if CODES == "int4" else -INT8_BIAS
        zeros = load_groups(
            zero_point, output, start, inputs, "U8", GROUP, DEPTH, WHOLE, STEP, BIAS
        )
        values = add_pairs(values, _for_each_input(zeros, DEPTH))
    elif CODES == "int4":
        values = center_int4(values)
    if GROUP:
        TIMES: tl.constexpr = 1 / (E2M1_FACTOR * _E2M1_HEADROOM) if CODES == "e2m1" else 1.0
        scales = load_groups(scale, output, start, inputs, SCALE, GROUP, DEPTH, WHOLE, TIMES)
        values = multiply_pairs(values, _for_each_input(scales, DEPTH))
    return values


@triton.jit
def load_output_scales(
    scale: tl.tensor,
    output_scale: tl.tensor,
    output: tl.tensor,
    CODES: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Returns the float32 factor of each output's sum."""
    factors = tl.load(output_scale + output)
    if not GROUP:
        factors *= _field(tl.load(scale + output), 0, SCALE)
    if CODES == "e2m1":
        factors *= _E2M1_HEADROOM
    return factors


@triton.jit
def load_int8_row(
    weight: tl.tensor,
    scale: tl.tensor,
    output_scale: tl.tensor,
    output: tl.tensor,
    column: tl.tensor,
    INPUTS: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Returns some columns of one row of a symmetric int8 weight, in float32."""
    BITS: tl.constexpr = 32 if SCALE == "F32" else 16 if SCALE == "F16" or SCALE == "BF16" else 8
    SIZE: tl.constexpr = GROUP if GROUP else INPUTS
    panel, lane, inside = output // _PANEL_WIDTH, output % _PANEL_WIDTH, column < INPUTS
    run = (panel * tl.cdiv(INPUTS, 32) * 2 + column // 16) * _PANEL_WIDTH + lane
    codes = tl.load(weight + run * 16 + column % 8 * 2 + column // 8 % 2, inside, 0)
    bit = column // SIZE * BITS
    word = (panel * tl.cdiv(INPUTS, SIZE * 32 // BITS) + bit // 32) * _PANEL_WIDTH + lane
    scales = _field(tl.load(scale + word, inside, 0) >> bit % 32, 0, SCALE)
    return (codes.to(tl.float32) + INT8_BIAS) * scales * tl.load(output_scale + output)
