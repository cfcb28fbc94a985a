"""Builds test cases for paged attention: a step, a filled cache and the expected result."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbuild.tune.cases import Case, add_scales_and_splits, noise
from mbuild_plugins import reference
from mbuild_plugins.gpu.launch import ceil_div
from mbuild_plugins.gpu.launchers.call import TargetConfig
from mbuild_runtime._core import PAGE_TOKENS
from mbuild_runtime.format.launches import Op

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


def attention_case(op: Op, config: TargetConfig, spans: Sequence[Span], cold_bytes: int) -> Case:
    """Sequences with equal spans hold equal values, each in pages of its own."""
    layer = (_LatentLayer if "kv" in op.buffers else _WindowLayer)(op, config.kv_dtype != "BF16")
    frequencies = torch.rand(op.buffers["rotary"].width // 2)
    rotary = reference.rotary_table(frequencies, torch.arange(max(map(sum, spans))), 1)
    new_rows, cached, expected = {}, {}, {}
    for first, rows in set(spans):
        span, end = (first, rows), first + rows
        given = {role: noise("BF16", end, op.buffers[role].width) for role in layer.activations}
        new_rows[span] = {role: each[first:] for role, each in given.items()}
        whole = [*(each.float() for each in given.values()), rotary[:end]]
        cached[span] = layer.pages(*whole, first=first)
        step = max(_REFERENCE_SCORES // end, 1)
        parts = [layer.attend(*whole, rows=slice(i, i + step)) for i in range(first, end, step)]
        expected[span] = torch.cat(parts)

    pages, layers = torch.cat([cached[span] for span in spans]), config.layers_per_group
    order, slots = torch.randperm(len(pages)), min(1 + cold_bytes // pages.nbytes, layers, 16)
    pool = torch.empty(len(pages), layers, *pages.shape[1:], dtype=pages.dtype)
    pool[order, :slots] = pages[:, None]
    positions = torch.tensor([at for first, rows in spans for at in range(first, first + rows)])
    inputs = {
        **{r: torch.cat([new_rows[span][r] for span in spans]) for r in layer.activations},
        **layer.weights,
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
    return add_scales_and_splits(op, case, layer.activations[-1])


def _offsets(sizes: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(sizes)]).int()


class _Layer:
    """A layer's methods take a whole sequence's activations in float32, and its rotary table."""

    activations: tuple[str, ...]
    """The last of these may arrive as a GEMM's partial sums."""

    def __init__(self, op: Op, fp8: bool) -> None:
        self.attributes: Any = op.attributes
        self.fp8, self.weights = fp8, dict[str, Tensor]()

    def rounded(self, x: Tensor) -> Tensor:
        return reference.to_fp8(x) if self.fp8 else x.bfloat16()

    def in_pages(self, tokens: Tensor, first: int) -> Tensor:
        """Returns bytes [pages, 16, ...], in which the slots from token `first` on hold NaN."""
        slots = ceil_div(len(tokens), PAGE_TOKENS) * PAGE_TOKENS
        padded = torch.full((slots, *tokens.shape[1:]), torch.nan)
        padded[:first] = tokens[:first]
        return self.rounded(padded).view(torch.uint8).view(slots // PAGE_TOKENS, PAGE_TOKENS, -1)


class _WindowLayer(_Layer):
    activations = ("qkv",)

    def pages(self, *whole: Tensor, first: int) -> Tensor:
        (qkv, rotary), kv_heads = whole, int(self.attributes["kv_heads"])
        heads = qkv.view(len(qkv), -1, rotary.shape[1])
        keys, values = heads[:, -2 * kv_heads : -kv_heads], heads[:, -kv_heads:]
        pages = self.in_pages(torch.stack([reference.rotate(keys, rotary), values], 2), first)
        return pages.view(len(pages), PAGE_TOKENS, 2 * kv_heads, -1).transpose(1, 2)

    def attend(self, *whole: Tensor, rows: slice) -> Tensor:
        return reference.window_attention(*whole, **self.attributes, fp8_cache=self.fp8, rows=rows)


class _LatentLayer(_Layer):
    activations = ("q", "kv")

    def __init__(self, op: Op, fp8: bool) -> None:
        super().__init__(op, fp8)
        gain, [size] = op.weights["kv_norm"], op.weights["kv_norm"].shape
        self.weights["kv_norm"] = 1 + noise(gain.dtype, size) / 8
        for role in ("key_up", "value_up"):
            self.weights[role] = noise("BF16", *op.weights[role].shape) / size**0.5

    def pages(self, *whole: Tensor, first: int) -> Tensor:
        (_, kv, rotary), gain = whole, self.weights["kv_norm"]
        latents = reference.rms_norm(kv[:, : len(gain)], gain, self.attributes["epsilon"])
        keys = kv[:, None, len(gain) :]
        if self.attributes["interleaved"]:
            keys = torch.cat([keys[..., 0::2], keys[..., 1::2]], -1)
        padding = torch.full((len(kv), -kv.shape[1] % 16), torch.nan)
        return self.in_pages(
            torch.cat([latents, reference.rotate(keys, rotary)[:, 0], padding], 1), first
        )

    def attend(self, *whole: Tensor, rows: slice) -> Tensor:
        inputs = *whole, *self.weights.values(), torch.arange(len(whole[0]))
        return reference.latent_attention(
            *inputs, **self.attributes, cached=lambda x: self.rounded(x).float(), rows=rows
        )
