"""The Pixtral encoder, with its patch merger and projector. It computes one image.

Only `coordinates` says where a patch lies, so patches may come in any order. They come cell by cell
(a cell is the square of patches that becomes one token), which makes merging a reshape.
"""

import torch
from torch import Tensor, nn

from mbuild.models.blocks import Block, Norm, activate
from mbuild.models.linear import Linear
from mbuild_runtime.format.spec import LayerSpec, VisionSpec

PREFIX = "vision."
"""The prefix of the encoder's weight names."""
_EPSILON = 1e-5


def grid_frequencies(vision: VisionSpec) -> Tensor:
    """Returns the RoPE frequencies for a patch's row, followed by those for its column."""
    dim = vision.head_dim
    frequencies = 1.0 / vision.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
    return torch.cat([frequencies[0::2], frequencies[1::2]])


class PatchStem(nn.Module):
    def __init__(self, vision: VisionSpec) -> None:
        super().__init__()
        self.patches = Linear(vision.patch_values, [vision.hidden_size])
        self.norm = Norm(vision.hidden_size, _EPSILON)
        self.frequencies = nn.Buffer(torch.empty(vision.head_dim // 2))

    def forward(self, pixels: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        angles = (coordinates.unsqueeze(2) * self.frequencies.view(2, -1)).flatten(1)
        return self.norm(self.patches(pixels)), torch.cat([angles.cos(), angles.sin()], -1)


def tower_layer(vision: VisionSpec) -> Block:
    heads = {"heads": vision.heads, "kv_heads": vision.heads, "head_dim": vision.head_dim}
    sizes = {"hidden": vision.hidden_size, "mlp": vision.mlp_size}
    return Block(
        LayerSpec(0),
        **sizes,
        **heads,
        epsilon=_EPSILON,
        activation=vision.activation,
        qkv_bias=False,
    )


class Projector(nn.Module):
    def __init__(self, vision: VisionSpec, outputs: int) -> None:
        super().__init__()
        hidden, epsilon, bias = (
            vision.hidden_size,
            vision.projector_norm_epsilon,
            vision.projector_bias,
        )
        self.patches, self.cell = vision.cell_patches, vision.cell_patches * hidden
        self.projector_norm = None if epsilon is None else Norm(hidden, epsilon)
        self.merger = Linear(self.cell, [hidden]) if vision.merger else None
        self.adapter_in = Linear(hidden, [outputs], bias=bias)
        self.activation = vision.projector_activation
        self.adapter_out = Linear(outputs, [outputs], bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.projector_norm:
            hidden = self.projector_norm(hidden)
        if self.merger:
            hidden = self.merger(hidden.reshape(-1, self.cell) if self.patches > 1 else hidden)
        embeddings: Tensor = self.adapter_out(activate(self.activation, self.adapter_in(hidden)))
        return embeddings
