"""Builds test cases for paged attention: a step, a filled cache and the expected result."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbuild.tune.cases import Case, add_scales_and_splits, noise
from mbuild_plugins import reference
from mbuild_plugins.gpu.launch import ceil_div
from mbuild_runtime._core import PAGE_TOKENS
from mbuild_runtime.format.launches import Op
from mbuild_runtime.format.spec import DecoderSpec

Span = tuple[int, int]
"""One sequence of a step, as its numbers of cached tokens and of new tokens."""
_REFERENCE_SCORES = 2**22
"""The reference takes a few rows at a time, so that each head has about this many scores."""


def usual_spans(rows: int, decoding: bool, cached_tokens: int) -> list[Span]:
    """Returns the step that a shape is tuned on: decodes of four lengths, or one prefill chunk."""
    if not decoding:
        return [(min(cached_tokens // 16, 4096) + 5, rows)]
    context = min(cached_tokens // rows, cached_tokens // 8)
    return [(context * (5 + 2 * (i % 4)) // 8 + 1, 1) for i in range(rows)]


def attention_case(op: Op, spec: DecoderSpec, spans: Sequence[Span], cold_bytes: int) -> Case:
    """Sequences with equal spans hold equal values, each in pages of its own."""
    kv_heads, dim, fp8 = int(op.attributes["kv_heads"]), spec.head_dim, spec.kv_dtype == "fp8"
    rotary = reference.rotary_table(torch.rand(dim // 2), torch.arange(max(map(sum, spans))), 1)
    new_rows, cached, expected = {}, {}, {}
    for span in set(spans):
        qkv = noise("BF16", sum(span), op.buffers["qkv"].width)
        new_rows[span] = qkv[span[0] :]
        cached[span] = _pages(qkv, rotary, span[0], kv_heads, fp8)
        expected[span] = _expected(op, qkv.float(), rotary[: len(qkv)], span[0], fp8)

    pages, layers = torch.cat([cached[span] for span in spans]), spec.groups.layers_per_group
    order, slots = torch.randperm(len(pages)), min(1 + cold_bytes // pages.nbytes, layers, 16)
    pool = torch.empty(len(pages), layers, *pages.shape[1:], dtype=pages.dtype)
    pool[order, :slots] = pages[:, None]
    positions = torch.tensor([at for first, rows in spans for at in range(first, first + rows)])
    inputs = {
        "qkv": torch.cat([new_rows[span] for span in spans]),
        "rotary": rotary[positions],
        "positions": positions.int(),
        "sequence_offsets": _offsets([rows for _, rows in spans]),
        "table_offsets": _offsets([len(cached[span]) for span in spans]),
        "page_table": order.int(),
    }
    case = Case(
        inputs,
        {"out": torch.cat([expected[span] for span in spans])},
        {"sequences": len(spans), "group": 0},
        pool,
        [{"slot": slot} for slot in range(slots)],
    )
    return add_scales_and_splits(op, case, "qkv")


def _offsets(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(sizes)]).int()


def _pages(qkv: Tensor, rotary: Tensor, cached: int, kv_heads: int, fp8: bool) -> Tensor:
    """Returns a sequence's KV pages as bytes. The slots of its new tokens hold NaN."""
    dim = rotary.shape[1]
    keys, values = (
        qkv[:cached, -2 * kv_heads * dim :].float().view(cached, 2, kv_heads, dim).unbind(1)
    )
    tokens = torch.full(
        (ceil_div(len(qkv), PAGE_TOKENS) * PAGE_TOKENS, kv_heads, 2, dim), torch.nan
    )
    tokens[:cached] = torch.stack([reference.rotate(keys, rotary[:cached]), values], 2)
    pages = tokens.view(-1, PAGE_TOKENS, kv_heads, 2, dim).permute(0, 2, 3, 1, 4).contiguous()
    return (reference.to_fp8(pages) if fp8 else pages.bfloat16()).view(torch.uint8)


def _expected(op: Op, qkv: Tensor, rotary: Tensor, first: int, fp8: bool) -> Tensor:
    attributes: Any = op.attributes
    step = max(_REFERENCE_SCORES // len(qkv), 1)
    parts = [
        reference.window_attention(
            qkv, rotary, **attributes, fp8_cache=fp8, rows=slice(i, i + step)
        )
        for i in range(first, len(qkv), step)
    ]
    return torch.cat(parts)
