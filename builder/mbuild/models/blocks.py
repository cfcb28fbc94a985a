"""What the decoder and the encoder are both made of.

Modules are only ever traced, on the meta device, so their buffers just declare the engine's
weights: their names, shapes and stored types. They compute in float32.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx import ops

from mbuild_runtime.format.spec import LayerSpec, Precision

FP8_MAX = 448.0
SMALLEST_SCALE = 1e-12


class Norm(nn.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = nn.Buffer(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class Linear(nn.Module):
    """Projections of one input, stacked. Each keeps its own scales."""

    def __init__(
        self, inputs: int, parts: list[int], precision: Precision = "bf16", bias: bool = False
    ) -> None:
        super().__init__()
        self.parts, self.precision = parts, precision
        dtype = torch.bfloat16 if precision == "bf16" else torch.float8_e4m3fn
        self.weight = nn.Buffer(torch.empty(sum(parts), inputs, dtype=dtype))
        if precision != "bf16":
            self.scale = nn.Buffer(torch.empty(sum(parts)))
        if precision == "fp8_static":
            self.input_scale = nn.Buffer(torch.empty(len(parts)))
        self.bias = nn.Buffer(torch.empty(sum(parts))) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.precision == "bf16":
            y = functional.linear(x, self.weight.float())
        else:
            y = functional.linear(self.quantized(x), self.weight.float()) * self.scale
        return y if self.bias is None else y + self.bias

    def quantized(self, x: Tensor) -> Tensor:
        if self.precision == "fp8_static":
            scale = self.input_scale.amax(0)  # the parts share an input, which must fit them all
        else:
            scale = (x.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=SMALLEST_SCALE)
        return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float() * scale


class Block(nn.Module):
    """Attention, then a gated MLP, each behind a norm."""

    def __init__(
        self,
        layer: LayerSpec,
        *,
        hidden: int,
        mlp: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        epsilon: float,
        qkv_bias: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        q, kv = heads * head_dim, kv_heads * head_dim
        self.attention_norm = Norm(hidden, epsilon)
        self.qkv = Linear(hidden, [q, kv, kv], layer.qkv, qkv_bias)
        self.out = Linear(q, [hidden], layer.out)
        self.mlp_norm = Norm(hidden, epsilon)
        self.gate_up = Linear(hidden, [mlp] * 2, layer.gate_up)
        self.down = Linear(mlp, [hidden], layer.down)

    def forward(self, hidden: Tensor, rotary: Tensor, positions: Tensor | None = None) -> Tensor:
        q, k, v = _slices(self.qkv(self.attention_norm(hidden)).unsqueeze(0), self.qkv.parts)
        cos, sin = _slices(rotary.unsqueeze(0), [self.head_dim // 2] * 2)
        q = ops.rotary_embedding(q, cos, sin, num_heads=self.heads)
        k = ops.rotary_embedding(k, cos, sin, num_heads=self.kv_heads)
        q, visible = (q, None) if positions is None else self.in_sequence(q, positions)
        attended = ops.attention(
            q, k, v, visible, q_num_heads=self.heads, kv_num_heads=self.kv_heads
        )
        hidden = torch.add(hidden, self.out(attended[0].squeeze(0)))
        gate, up = _slices(self.gate_up(self.mlp_norm(hidden)), self.gate_up.parts)
        return torch.add(hidden, self.down(functional.silu(gate) * up))

    def in_sequence(self, q: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and which keys each sees. With no positions, each sees all."""
        raise NotImplementedError


def _slices(x: Tensor, widths: list[int]) -> list[Tensor]:
    """As `split`, which would export as a sequence that TensorRT cannot parse."""
    return [x[..., sum(widths[:i]) : sum(widths[: i + 1])] for i in range(len(widths))]
