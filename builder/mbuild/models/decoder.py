"""The one decoder. Every supported model is a `DecoderSpec` of it.

It is only ever traced, on the meta device, so its buffers just declare the engine's weights: their
names, shapes and stored types. It computes one sequence in float32, with no cache.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx import ops

from mbuild_runtime.folder.spec import DecoderSpec, LayerSpec, Precision

FP8_MAX = 448.0
SMALLEST_SCALE = 1e-12


def rotary_frequencies(spec: DecoderSpec) -> Tensor:
    dim, theta = spec.head_dim, spec.rope_theta
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, dim, 2).float() / dim)
    if (yarn := spec.yarn) is None:
        return frequencies

    def channel(turns: float) -> float:
        """The one that turns this often over the original context."""
        return dim * math.log(yarn.original_length / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = max(math.floor(channel(yarn.beta_fast)), 0)
    high = min(math.ceil(channel(yarn.beta_slow)), dim - 1)
    ramp = ((torch.arange(dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
    return frequencies * (1 - ramp) + frequencies / yarn.factor * ramp


class Norm(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.epsilon = spec.norm_epsilon
        self.weight = nn.Buffer(torch.empty(spec.hidden_size))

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


class Stem(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.amplitude = spec.yarn.amplitude if spec.yarn else 1.0
        self.embedding = Linear(spec.hidden_size, [spec.vocab_size])
        self.frequencies = nn.Buffer(torch.empty(spec.head_dim // 2))

    def forward(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions.float().unsqueeze(1) * self.frequencies
        rotary = torch.cat([angles.cos(), angles.sin()], -1)
        if self.amplitude != 1:
            rotary = rotary * self.amplitude
        return functional.embedding(tokens, self.embedding.weight).float(), rotary


class Layer(nn.Module):
    def __init__(self, spec: DecoderSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.spec, self.window = spec, layer.window
        hidden, q, kv = spec.hidden_size, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self.attention_norm = Norm(spec)
        self.qkv = Linear(hidden, [q, kv, kv], layer.qkv, spec.qkv_bias)
        self.out = Linear(q, [hidden], layer.out)
        self.mlp_norm = Norm(spec)
        self.gate_up = Linear(hidden, [spec.mlp_size] * 2, layer.gate_up)
        self.down = Linear(spec.mlp_size, [hidden], layer.down)

    def forward(self, hidden: Tensor, rotary: Tensor, positions: Tensor) -> Tensor:
        attended = self.attend(self.qkv(self.attention_norm(hidden)), rotary, positions)
        hidden = torch.add(hidden, self.out(attended))
        gate, up = _slices(self.gate_up(self.mlp_norm(hidden)), self.gate_up.parts)
        return torch.add(hidden, self.down(functional.silu(gate) * up))

    def attend(self, qkv: Tensor, rotary: Tensor, positions: Tensor) -> Tensor:
        spec = self.spec
        q, k, v = _slices(qkv.unsqueeze(0), self.qkv.parts)
        cos, sin = _slices(rotary.unsqueeze(0), [spec.head_dim // 2] * 2)
        q = ops.rotary_embedding(q, cos, sin, num_heads=spec.heads)
        k = ops.rotary_embedding(k, cos, sin, num_heads=spec.kv_heads)
        if scaling := spec.query_scaling:
            laps = (positions.float().unsqueeze(1) / scaling.length).floor()
            q = q * (torch.log(laps + 1) * scaling.beta + 1)
        distance = positions.unsqueeze(1) - positions
        visible = (distance >= 0) & (distance < self.window) if self.window else distance >= 0
        attended = ops.attention(
            q, k, v, visible, q_num_heads=spec.heads, kv_num_heads=spec.kv_heads
        )
        return attended[0].squeeze(0)


class Head(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.norm = Norm(spec)
        self.head = Linear(spec.hidden_size, [spec.vocab_size])

    def forward(self, hidden: Tensor, sample_rows: Tensor) -> Tensor:
        logits: Tensor = self.head(functional.embedding(sample_rows, self.norm(hidden)))
        return logits


def declared_weights(spec: DecoderSpec) -> dict[str, Tensor]:
    """Every weight of the engine by name, as a meta tensor."""
    with torch.device("meta"):
        layers = nn.ModuleList(Layer(spec, layer) for layer in spec.layers)
        weights = dict(Stem(spec).named_buffers()) | dict(layers.named_buffers("layers"))
        weights |= dict(Head(spec).named_buffers())
    if spec.tied_head:
        del weights["head.weight"]
    return weights


def weight_bytes(spec: DecoderSpec) -> int:
    return sum(weight.nbytes for weight in declared_weights(spec).values())


def _slices(x: Tensor, widths: list[int]) -> list[Tensor]:
    """As `split`, which would export as a sequence that TensorRT cannot parse."""
    return [x[..., sum(widths[:i]) : sum(widths[: i + 1])] for i in range(len(widths))]
