"""Kernels that treat each row separately. The grid's first axis is the row."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.fp8 import quantize, row_scale
from mbuild_plugins.gpu.kernels.gemm import load_product
from mbuild_plugins.gpu.kernels.overlap import let_next_kernel_start, wait_for_inputs
from mbuild_plugins.schemas import IMAGE_TOKEN

_IMAGE_TOKEN = tl.constexpr(IMAGE_TOKEN)


@triton.jit
def rms_norm(
    residual: tl.tensor,
    x: tl.tensor,
    partial_sums: tl.tensor,
    splits: tl.tensor,
    weight: tl.tensor,
    input_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    total: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds the residual, normalizes and quantizes in one pass, with the whole row in registers."""
    let_next_kernel_start(OVERLAP)
    column = tl.arange(0, BLOCK)
    index, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    gain = tl.load(weight + column, inside, 0.0)
    wait_for_inputs(OVERLAP)
    if residual is not None:
        values = tl.load(residual + index, inside, 0.0)
        values += load_product(x, partial_sums, splits, tl.num_programs(0) * WIDTH, index, inside)
        tl.store(total + index, values, inside)
    else:
        values = tl.load(x + index, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * gain
    if out_scale is not None:
        scale = row_scale(tl.max(tl.abs(values)), input_scale, SCALES)
        tl.store(out_scale + tl.program_id(0), scale)
        values /= scale
    tl.store(out + index, quantize(values, out.dtype.element_ty), inside)


@triton.jit
def copy(
    x: tl.tensor,
    input_scale: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    WIDTH: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copies or quantizes a row. With a dynamic scale, the row must fit in one block."""
    let_next_kernel_start(OVERLAP)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = tl.program_id(0).to(tl.int64) * WIDTH
    wait_for_inputs(OVERLAP)
    values = tl.load(x + first + column, column < WIDTH, 0.0).to(tl.float32)
    if out_scale is not None:
        scale = row_scale(tl.max(tl.abs(values)), input_scale, SCALES)
        tl.store(out_scale + tl.program_id(0), scale, tl.program_id(1) == 0)
        values /= scale
    tl.store(out + first + column, quantize(values, out.dtype.element_ty), column < WIDTH)


@triton.jit
def join_shards(
    shards: tl.tensor, out: tl.tensor, SHARD: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Rearranges the result of an all-gather, [ranks, rows, SHARD], into [rows, WIDTH]."""
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = (column // SHARD * tl.num_programs(0) + row) * SHARD + column % SHARD
    tl.store(out + row * WIDTH + column, tl.load(shards + source, column < WIDTH), column < WIDTH)


@triton.jit
def bias_add(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(x + index, inside, 0.0).to(tl.float32) + tl.load(bias + column, inside, 0.0)
    tl.store(out + index, values.to(out.dtype.element_ty), inside)


@triton.jit
def concat(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    LEFT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_left, inside = column < LEFT, column < WIDTH
    first = tl.load(left + row * LEFT + column, in_left)
    second = tl.load(right + row * (WIDTH - LEFT) + column - LEFT, inside & (column >= LEFT))
    tl.store(out + row * WIDTH + column, tl.where(in_left, first, second), inside)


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
    total = tl.load(residual + index, inside).to(tl.float32) + tl.load(x + index, inside)
    tl.store(out + index, total.to(out.dtype.element_ty), inside)


@triton.jit
def _activated(x: tl.tensor, ERF: tl.constexpr, TANH: tl.constexpr) -> tl.tensor:
    """Applies exact GELU, or GELU's tanh approximation, or else SiLU."""
    if ERF:
        gate = 0.5 * (1.0 + tl.erf(x * 0.7071067811865476))
    elif TANH:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        gate = tl.sigmoid(1.5957691216057308 * x * (1.0 + 0.044715 * x * x))
    else:
        gate = tl.sigmoid(x)
    return x * gate


@triton.jit
def glu(
    gate_up: tl.tensor,
    out: tl.tensor,
    ERF: tl.constexpr,
    TANH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Runs only after a GEMM that has no variant which applies this unit itself."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + row * (2 * WIDTH) + column, column < WIDTH
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    result = _activated(gate, ERF, TANH) * up
    tl.store(out + row * WIDTH + column, result.to(out.dtype.element_ty), inside)


@triton.jit
def activate(
    x: tl.tensor,
    out: tl.tensor,
    ERF: tl.constexpr,
    TANH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = _activated(tl.load(x + index, inside, 0.0).to(tl.float32), ERF, TANH)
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
