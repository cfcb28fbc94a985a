"""The modules that the decoder and the image encoder share.

Modules are only ever traced, on the meta device, so their buffers just declare the engine's
weights: their names, shapes and stored types. They compute in float32.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.onnx import ops

from mbuild.models.linear import Linear
from mbuild_runtime.format.spec import Activation, LayerSpec


def activate(activation: Activation, x: Tensor) -> Tensor:
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def gated_mlp(x: Tensor, gate_up: Linear, down: Linear, activation: Activation) -> Tensor:
    gate, up = _slices(gate_up(x), gate_up.outputs)
    y: Tensor = down(activate(activation, gate) * up)
    return y


class Norm(nn.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = nn.Buffer(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class Block(nn.Module):
    """A pre-norm transformer block: attention, then a gated MLP."""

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
        activation: Activation,
        qkv_bias: bool = False,
    ) -> None:
        """A subclass supplies the attention or the MLP that `layer` leaves out."""
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.activation = activation
        q, kv = heads * head_dim, kv_heads * head_dim
        self.attention_norm = Norm(hidden, epsilon)
        if layer.qkv:
            self.qkv = Linear(hidden, [q, kv, kv], layer.qkv, qkv_bias)
        self.out = Linear(q, [hidden], layer.out)
        self.mlp_norm = Norm(hidden, epsilon)
        if layer.gate_up:
            self.gate_up = Linear(hidden, [mlp] * 2, layer.gate_up)
            self.down = Linear(mlp, [hidden], layer.down)

    def forward(self, hidden: Tensor, rotary: Tensor, positions: Tensor | None = None) -> Tensor:
        attended = self.attend(self.attention_norm(hidden), rotary, positions)
        hidden = torch.add(hidden, self.out(attended))
        return torch.add(hidden, self.feed_forward(self.mlp_norm(hidden)))

    def attend(self, x: Tensor, rotary: Tensor, positions: Tensor | None) -> Tensor:
        q, k, v = _slices(self.qkv(x).unsqueeze(0), self.qkv.outputs)
        cos, sin = _slices(rotary.unsqueeze(0), [self.head_dim // 2] * 2)
        q = ops.rotary_embedding(q, cos, sin, num_heads=self.heads)
        k = ops.rotary_embedding(k, cos, sin, num_heads=self.kv_heads)
        q, visible = (q, None) if positions is None else self.mask_and_scale(q, positions)
        attended = ops.attention(
            q, k, v, visible, q_num_heads=self.heads, kv_num_heads=self.kv_heads
        )
        return attended[0].squeeze(0)

    def feed_forward(self, x: Tensor) -> Tensor:
        return gated_mlp(x, self.gate_up, self.down, self.activation)

    def mask_and_scale(self, q: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scaled queries and the attention mask. The encoder needs neither."""
        raise NotImplementedError


def _slices(x: Tensor, widths: list[int]) -> list[Tensor]:
    """Does what `split` does, which would export as a sequence that TensorRT cannot parse."""
    return [x[..., sum(widths[:i]) : sum(widths[: i + 1])] for i in range(len(widths))]
