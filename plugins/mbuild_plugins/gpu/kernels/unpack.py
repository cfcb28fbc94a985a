"""Rearranges stored panels (see panels.py) as the GEMMs read them. The grid is (panels, blocks).

| Weights | On the GPU |
|---|---|
| BF16 and FP8 | Plain rows |
| Integer and e2m1 codes | Halfwords [panels, runs, 16, 8], in the order of `unpack_codes` |
| Scales and zero points | 32-bit words [panels, words, 16], the least that `cp.async` moves |
"""

import triton
import triton.language as tl

from mbuild_plugins.panels import INPUT_MULTIPLE, WIDTH

_PANEL_WIDTH, _INPUT_MULTIPLE = tl.constexpr(WIDTH), tl.constexpr(INPUT_MULTIPLE)


@triton.jit
def panels_to_rows(
    panels: tl.tensor, out: tl.tensor, outputs: tl.tensor, inputs: tl.tensor, BLOCK: tl.constexpr
) -> None:
    lane = tl.arange(0, _PANEL_WIDTH)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    first = tl.program_id(0).to(tl.int64) * _PANEL_WIDTH
    inside = (first + lane < outputs) & (column < inputs)
    panel = panels + first * (tl.cdiv(inputs, _INPUT_MULTIPLE) * _INPUT_MULTIPLE)
    values = tl.load(panel + (column // 2 * _PANEL_WIDTH + lane) * 2 + column % 2, inside)
    tl.store(out + (first + lane) * inputs + column, values, inside)


@triton.jit
def interleave_codes(
    panels: tl.tensor, out: tl.tensor, size: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A panel has `size` bytes. Each 256 of them are a run, and are only reordered."""
    byte = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    run = tl.program_id(0).to(tl.int64) * size + byte // 256 * 256
    lane, halfword, half = byte // 16 % _PANEL_WIDTH, byte // 2 % 8, byte % 2
    result = tl.zeros((BLOCK,), tl.int32)
    for field in tl.static_range(8 // BITS):
        bit = (8 * (half * (8 // BITS) + field) + halfword) * BITS  # within the row's 16 bytes
        stored = tl.load(panels + run + bit // 32 * 64 + lane * 4 + bit // 8 % 4, byte < size, 0)
        result |= ((stored.to(tl.int32) >> bit % 8) & ((1 << BITS) - 1)) << field * BITS
    tl.store(out + run + byte % 256, result.to(tl.uint8), byte < size)


@triton.jit
def pack_groups(
    panels: tl.tensor, out: tl.tensor, size: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A stored panel has `size` bytes. A row's last word is padded with zeros."""
    ITEM: tl.constexpr = BITS // 8
    WORDS: tl.constexpr = 4 * _PANEL_WIDTH
    panel, padded = tl.program_id(0).to(tl.int64), tl.cdiv(size, WORDS) * WORDS
    byte = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lane, in_row = byte // 4 % _PANEL_WIDTH, byte // WORDS * 4 + byte % 4
    source = (in_row // ITEM * _PANEL_WIDTH + lane) * ITEM + in_row % ITEM
    values = tl.load(panels + panel * size + source, source < size, 0)
    tl.store(out + panel * padded + byte, values, byte < padded)
