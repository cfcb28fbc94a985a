"""The one decoder. Every supported model is a `DecoderSpec` of it.

It computes one sequence, with no cache.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbuild.models.blocks import Block, Norm
from mbuild.models.linear import Linear
from mbuild.models.single_node import as_single_node
from mbuild_plugins.schemas import IMAGE_TOKEN, INT8_EMBEDDING, INT8_EMBEDDING_WITH_IMAGES
from mbuild_runtime.format.spec import DecoderSpec, Interpolation, LayerSpec


def rotary_frequencies(spec: DecoderSpec) -> Tensor:
    dim, theta = spec.head_dim, spec.rope_theta
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, dim, 2).float() / dim)
    if spec.interpolation:
        return _interpolated(frequencies, spec.interpolation)
    if (yarn := spec.yarn) is None:
        return frequencies

    def channel(turns: float) -> float:
        """Returns the channel that rotates this many times over the original context."""
        return dim * math.log(yarn.original_length / (2 * math.pi * turns)) / (2 * math.log(theta))

    low, high = channel(yarn.beta_fast), channel(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    ramp = ((torch.arange(dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)
    return frequencies * (1 - ramp) + frequencies / yarn.factor * ramp


def _interpolated(frequencies: Tensor, interpolation: Interpolation) -> Tensor:
    if interpolation.wavelengths is None:
        return frequencies / interpolation.factor
    high, low = (2 * math.pi / wavelength for wavelength in interpolation.wavelengths)
    kept = ((frequencies - low) / (high - low or 1e-12)).clamp(0, 1)
    return frequencies * kept + frequencies / interpolation.factor * (1 - kept)


class Stem(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.amplitude = spec.yarn.amplitude if spec.yarn else 1.0
        self.embedding = Linear(spec.hidden_size, [spec.vocab_size], spec.embedding_format)
        self.frequencies = nn.Buffer(torch.empty(spec.head_dim // 2))

    def forward(
        self, tokens: Tensor, positions: Tensor, image_embeddings: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        angles = positions.float().unsqueeze(1) * self.frequencies
        rotary = torch.cat([angles.cos(), angles.sin()], -1)
        if self.amplitude != 1:
            rotary = rotary * self.amplitude
        if self.embedding.format_name != "bf16":
            return self._int8_embedding(tokens, image_embeddings), rotary
        if image_embeddings is None:
            return functional.embedding(tokens, self.embedding.weight).float(), rotary
        in_image = tokens >= IMAGE_TOKEN
        text = functional.embedding(torch.where(in_image, 0, tokens), self.embedding.weight)
        image = functional.embedding(
            torch.where(in_image, tokens - IMAGE_TOKEN, 0), image_embeddings
        )
        return torch.where(in_image.unsqueeze(1), image, text.float()), rotary

    def _int8_embedding(self, tokens: Tensor, image_embeddings: Tensor | None) -> Tensor:
        [table] = self.embedding.gemms
        schema, inputs = INT8_EMBEDDING, [*self.embedding.tensors_of(table), tokens]
        if image_embeddings is not None:
            schema, inputs = INT8_EMBEDDING_WITH_IMAGES, [image_embeddings, *inputs]
        return as_single_node(
            schema, inputs, width=self.embedding.inputs, **table.format.attributes
        )


class Layer(Block):
    def __init__(self, spec: DecoderSpec, layer: LayerSpec) -> None:
        super().__init__(
            layer,
            hidden=spec.hidden_size,
            mlp=spec.mlp_size,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            epsilon=spec.norm_epsilon,
            activation=spec.activation,
            qkv_bias=spec.qkv_bias,
        )
        self.scaling, self.window = spec.query_scaling, layer.window

    def mask_and_scale(self, q: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if scaling := self.scaling:
            periods = (positions.float().unsqueeze(1) / scaling.length).floor()
            q = q * (torch.log(periods + 1) * scaling.beta + 1)
        distance = positions.unsqueeze(1) - positions
        return q, (distance >= 0) & (distance < self.window) if self.window else distance >= 0


class Head(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.norm = Norm(spec.hidden_size, spec.norm_epsilon)
        self.head = Linear(spec.hidden_size, [spec.vocab_size], spec.head_format)

    def forward(self, hidden: Tensor, sample_rows: Tensor) -> Tensor:
        logits: Tensor = self.head(functional.embedding(sample_rows, self.norm(hidden)))
        return logits
