"""What each plugin op computes, in float32 torch. Every kernel is tested against these."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from mbuild_plugins.dtypes import from_onnx
from mbuild_plugins.schemas import IMAGE_TOKEN
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_plugins.weight_formats.fp8 import FP8, FP8_MAX, MIN_SCALE
from mbuild_plugins.weight_formats.fp8 import to_fp8 as to_fp8
from mbuild_plugins.weight_formats.grouped import grouped_format


def embedding(table: Tensor, tokens: Tensor) -> Tensor:
    return table[tokens].float()


def embedding_with_images(image_embeddings: Tensor, table: Tensor, tokens: Tensor) -> Tensor:
    rows = torch.where(tokens >= IMAGE_TOKEN, tokens - IMAGE_TOKEN + len(table), tokens)
    return torch.cat([table.float(), image_embeddings])[rows]


def int8_embedding(
    table: Tensor,
    scale: Tensor,
    output_scale: Tensor,
    tokens: Tensor,
    *,
    group_size: int,
    scale_type: int,
) -> Tensor:
    rows = (each.index_select(0, tokens) for each in (table, scale, output_scale))
    weight_format = grouped_format("int8", int(group_size), from_onnx(int(scale_type)))
    return weight_format.dequantize(*rows)


def int8_embedding_with_images(
    image_embeddings: Tensor,
    table: Tensor,
    scale: Tensor,
    output_scale: Tensor,
    tokens: Tensor,
    **attributes: int,
) -> Tensor:
    in_image = tokens >= IMAGE_TOKEN
    text = int8_embedding(
        table, scale, output_scale, torch.where(in_image, 0, tokens), **attributes
    )
    image = functional.embedding(torch.where(in_image, tokens - IMAGE_TOKEN, 0), image_embeddings)
    return torch.where(in_image.unsqueeze(1), image, text)


def grid_rotary_table(coordinates: Tensor, frequencies: Tensor) -> Tensor:
    """The first half of the frequencies turn by a patch's row, and the rest by its column."""
    angles = coordinates.repeat_interleave(len(frequencies) // 2, 1) * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def rotary_table(frequencies: Tensor, positions: Tensor, amplitude: float) -> Tensor:
    angles = positions.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * amplitude


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def add_rms_norm(
    residual: Tensor, x: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    return rms_norm(residual + x, weight, epsilon), residual + x


bf16_gemm = BF16.multiply
fp8_gemm = FP8.multiply


def quantize(x: Tensor, input_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the FP8 codes and the scale of each row, as a quantizing op writes them."""
    scale = (x.abs().amax(1, keepdim=True) / FP8_MAX).clamp(min=MIN_SCALE)
    if input_scale is not None:
        scale = input_scale.max().expand_as(scale)
    return to_fp8(x / scale), scale


def w8a8_gemm(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return fp8_gemm(x.float(), weight, scale) * x_scale


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias


def concat(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], 1)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return gelu(gate) * up


def tanh_geglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return tanh_gelu(gate) * up


def choose_experts(router_logits: Tensor, chosen: int) -> Tensor:
    """Returns each token's experts, the best first. In a tie, the lower number wins."""
    return router_logits.sort(descending=True, stable=True).indices[:, :chosen]


def mix(
    x: Tensor, router_logits: Tensor, choices: Tensor, run: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """Sums each token's chosen experts. `run` takes an expert's number and its rows of `x`."""
    weights, total = router_logits.to(x.dtype).gather(1, choices).softmax(1), torch.zeros_like(x)
    for expert in choices.unique().tolist():  # type: ignore[no-untyped-call]
        tokens, place = torch.where(choices == expert)
        total[tokens] += run(expert, x[tokens]) * weights[tokens, place, None]
    return total


def experts(
    multiply: Callable[..., Tensor],
    x: Tensor,
    router_logits: Tensor,
    *tensors: Tensor,
    chosen: int,
    expert_size: int,
    routed_scale: float,
    **format_attributes: int,
) -> Tensor:
    """`multiply` is the reference for the weight format's GEMM."""
    gate_up, down = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]

    def project(rows: Tensor, stack: tuple[Tensor, ...], expert: int, outputs: int) -> Tensor:
        own = (tensor[expert * outputs : (expert + 1) * outputs] for tensor in stack)
        return multiply(rows, *own, **format_attributes)

    def run(expert: int, rows: Tensor) -> Tensor:
        gated = swiglu(project(rows, gate_up, expert, 2 * int(expert_size)))
        return project(gated, down, expert, x.shape[1])

    return mix(x, router_logits, choose_experts(router_logits, int(chosen)), run) * routed_scale


def gather_rows(x: Tensor, sample_rows: Tensor) -> Tensor:
    return x[sample_rows]


def join_shards(x: Tensor, ranks: int) -> Tensor:
    return x.view(ranks, len(x), -1).transpose(0, 1).flatten(1)


def rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x)


def tanh_gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def merge_patches(x: Tensor, patches: int) -> Tensor:
    return x.reshape(len(x) // patches, -1)


def image_attention(qkv: Tensor, rotary: Tensor, heads: int) -> Tensor:
    """Computes one image, in which every patch attends to every other."""
    q, k, v = qkv.view(len(qkv), 3 * heads, -1).chunk(3, 1)
    q, k, v = (x.transpose(0, 1)[None] for x in (rotate(q, rotary), rotate(k, rotary), v))
    return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)


def window_attention(
    qkv: Tensor,
    rotary: Tensor,
    *,
    heads: int,
    kv_heads: int,
    window: int,
    query_scale_beta: float,
    query_scale_length: int,
    fp8_cache: bool = False,
    rows: slice = slice(None),
) -> Tensor:
    """Computes `rows` of one whole sequence. Paging and chunking must not change the result."""
    keys = torch.arange(len(qkv), device=qkv.device)
    positions = keys[rows]
    q, k, v = qkv.view(len(qkv), heads + 2 * kv_heads, -1).tensor_split([heads, -kv_heads], 1)
    q, k = rotate(q[rows], rotary[rows]), rotate(k, rotary)

    def cached(x: Tensor) -> Tensor:
        return (
            (to_fp8(x) if fp8_cache else x.bfloat16())
            .float()
            .repeat_interleave(heads // kv_heads, 1)
        )

    scale = 1 + query_scale_beta * torch.log(1.0 + positions // query_scale_length)
    scores = torch.einsum("qhd,khd->hqk", q * scale[:, None, None], cached(k))
    distance = positions[:, None] - keys
    visible = (distance >= 0) & (distance < (window or len(qkv)))
    weights = (scores / q.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, cached(v)).flatten(1)


def latent_attention(
    q: Tensor,
    kv: Tensor,
    rotary: Tensor,
    kv_norm: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    positions: Tensor,
    *,
    heads: int,
    interleaved: int,
    epsilon: float,
    softmax_scale: float,
    query_scale_beta: float,
    query_scale_length: int,
    cached: Callable[[Tensor], Tensor] = lambda x: x,
    rows: slice = slice(None),
) -> Tensor:
    """Computes `rows` of one whole sequence, with every head's keys and values expanded.

    `cached` rounds the latents and the rotary keys, as a cache does.
    """
    size, plain = kv_norm.shape[0], key_up.shape[1]

    def turned(x: Tensor, table: Tensor) -> Tensor:
        return rotate(torch.cat([x[..., 0::2], x[..., 1::2]], -1) if interleaved else x, table)

    latents = cached(rms_norm(kv[:, :size], kv_norm, epsilon))
    rotary_keys = cached(turned(kv[:, None, size:], rotary))[:, 0]
    keys = latents @ key_up.to(q.dtype).view(heads, size, plain)
    values = latents @ value_up.to(q.dtype).view(heads, -1, size).transpose(1, 2)

    periods = (positions[rows].to(q.dtype) / query_scale_length).floor()
    scale = softmax_scale * (1 + query_scale_beta * torch.log(1 + periods))
    q = torch.unflatten(q[rows] * scale[:, None], 1, (heads, -1))
    scores = q[..., :plain].transpose(0, 1) @ keys.transpose(1, 2)
    scores = scores + turned(q[..., plain:], rotary[rows]).transpose(0, 1) @ rotary_keys.T
    weights = scores.masked_fill(positions[rows, None] < positions, -torch.inf).softmax(-1)
    return (weights @ values).transpose(0, 1).flatten(1)
