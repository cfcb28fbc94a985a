"""The ops that treat each row alone. The grid's first axis is the row."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import FP8_MAX, narrow
from mbuild_plugins.schemas import IMAGE_TOKEN

_IMAGE_TOKEN = tl.constexpr(IMAGE_TOKEN)


@triton.jit
def _row_scale(largest: tl.tensor, input_scale: tl.tensor, SCALES: tl.constexpr) -> tl.tensor:
    """What a row is divided by to become FP8: the largest stored scale, or else its own."""
    if input_scale is None:
        scale = tl.maximum(largest / FP8_MAX, 1e-12)
    else:
        scale = tl.load(input_scale)
        for part in tl.static_range(1, SCALES):
            scale = tl.maximum(scale, tl.load(input_scale + part))
    return scale


@triton.jit
def rms_norm(
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    input_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    total: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Residual, norm and quantization in one pass, with the whole row in registers."""
    column = tl.arange(0, BLOCK)
    index, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(x + index, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + index, inside, 0.0)
        tl.store(total + index, values, inside)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    values *= tl.load(weight + column, inside, 0.0)
    if out_scale is not None:
        scale = _row_scale(tl.max(tl.abs(values)), input_scale, SCALES)
        tl.store(out_scale + tl.program_id(0), scale)
        values /= scale
    tl.store(out + index, narrow(values, out.dtype.element_ty), inside)


@triton.jit
def _activated(
    x: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    row = x + tl.program_id(0).to(tl.int64) * (2 * WIDTH if GATED else WIDTH)
    values = tl.load(row + column, column < WIDTH, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(row + WIDTH + column, column < WIDTH, 0.0)
    return values


@triton.jit
def activate(
    x: tl.tensor,
    input_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """SwiGLU, quantization, or both. The programs of a row take its blocks in turn."""
    largest = tl.zeros((BLOCK,), tl.float32)
    if out_scale is not None:
        if input_scale is None:
            for start in range(0, WIDTH, BLOCK):
                block = _activated(x, start + tl.arange(0, BLOCK), WIDTH, GATED)
                largest = tl.maximum(largest, tl.abs(block))
        scale = _row_scale(tl.max(largest), input_scale, SCALES)
        tl.store(out_scale + tl.program_id(0), scale, tl.program_id(1) == 0)
    row = out + tl.program_id(0).to(tl.int64) * WIDTH
    for start in range(tl.program_id(1) * BLOCK, WIDTH, tl.num_programs(1) * BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = _activated(x, column, WIDTH, GATED)
        if out_scale is not None:
            values /= scale
        tl.store(row + column, narrow(values, out.dtype.element_ty), column < WIDTH)


@triton.jit
def bias_add(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(x + index, inside, 0.0).to(tl.float32) + tl.load(bias + column, inside, 0.0)
    tl.store(out + index, values.to(out.dtype.element_ty), inside)


@triton.jit
def gather(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(indices + tl.program_id(0)).to(tl.int64)
    values = tl.load(table + source * WIDTH + column, column < WIDTH).to(out.dtype.element_ty)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit
def gather_with_images(
    table: tl.tensor,
    images: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + tl.program_id(0)).to(tl.int64)
    if token >= _IMAGE_TOKEN:
        values = tl.load(images + (token - _IMAGE_TOKEN) * WIDTH + column, column < WIDTH)
    else:
        values = tl.load(table + token * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit
def residual_add(
    residual: tl.tensor, x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    tl.store(out + index, tl.load(residual + index, inside) + tl.load(x + index, inside), inside)


@triton.jit
def gelu(x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(x + index, inside, 0.0).to(tl.float32)
    values *= 0.5 * (1.0 + tl.erf(values * 0.7071067811865476))
    tl.store(out + index, values.to(out.dtype.element_ty), inside)


@triton.jit
def rotary_table(
    frequencies: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    amplitude: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    position = tl.load(positions + tl.program_id(0)).to(tl.float32)
    angle = position * tl.load(frequencies + column, column < HALF, 0.0)
    row = out + tl.program_id(0) * 2 * HALF + column
    tl.store(row, tl.cos(angle) * amplitude, column < HALF)
    tl.store(row + HALF, tl.sin(angle) * amplitude, column < HALF)
