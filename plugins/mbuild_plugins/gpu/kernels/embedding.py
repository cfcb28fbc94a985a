"""Looks up tokens in an int8 table, which has the layout of a GEMM's weight."""

import triton
import triton.language as tl

from mbuild_plugins.gpu.kernels.weight_tiles import load_int8_row
from mbuild_plugins.schemas import IMAGE_TOKEN

_IMAGE_TOKEN = tl.constexpr(IMAGE_TOKEN)


@triton.jit
def gather_int8(
    table: tl.tensor,
    scale: tl.tensor,
    output_scale: tl.tensor,
    images: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + tl.program_id(0)).to(tl.int64)
    row = tl.where(token < _IMAGE_TOKEN, token, 0)
    values = load_int8_row(table, scale, output_scale, row, column, WIDTH, SCALE, GROUP)
    if images is not None:  # noqa: SIM102 (this one is decided when the kernel is compiled)
        if token >= _IMAGE_TOKEN:
            values = tl.load(images + (token - _IMAGE_TOKEN) * WIDTH + column, column < WIDTH)
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + column, values, column < WIDTH)
