"""The one decoder. Every supported model is a `DecoderSpec` of it.

It computes one sequence, with no cache.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbuild.models.blocks import Block, Norm, gated_mlp
from mbuild.models.linear import LatentUp, Linear
from mbuild.models.single_node import as_single_node
from mbuild_plugins.schemas import (
    IMAGE_TOKEN,
    INT8_EMBEDDING,
    INT8_EMBEDDING_WITH_IMAGES,
    LATENT_ATTENTION,
)
from mbuild_runtime.format.spec import (
    DecoderSpec,
    ExpertsSpec,
    Interpolation,
    LatentSpec,
    LayerSpec,
    QueryScaling,
)


def rotary_frequencies(spec: DecoderSpec) -> Tensor:
    dim, theta = spec.rotary_dim, spec.rope_theta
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
        self.frequencies = nn.Buffer(torch.empty(spec.rotary_dim // 2))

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
            head_dim=spec.value_dim,
            epsilon=spec.norm_epsilon,
            activation=spec.activation,
            qkv_bias=spec.qkv_bias,
        )
        self.scaling, self.window = spec.query_scaling, layer.window
        self.latent, self.experts = spec.latent, spec.experts if layer.experts_down else None
        if self.latent:
            self._add_latent_attention(self.latent, layer, spec.hidden_size, spec.head_dim)
        if self.experts:
            self._add_experts(self.experts, layer, spec.hidden_size)

    def _add_latent_attention(
        self, latent: LatentSpec, layer: LayerSpec, hidden: int, head_dim: int
    ) -> None:
        self.q_down = Linear(hidden, [latent.query_rank], layer.q_down)
        self.q_norm = Norm(latent.query_rank, latent.norm_epsilon)
        self.q_up = Linear(latent.query_rank, [self.heads * head_dim], layer.q_up)
        self.kv_down = Linear(hidden, [latent.size + latent.rotary_dim], layer.kv_down)
        self.kv_norm = Norm(latent.size, latent.norm_epsilon)
        plain = head_dim - latent.rotary_dim
        self.kv_up = LatentUp(latent.size, self.heads, plain, latent.value_dim)

    def _add_experts(self, experts: ExpertsSpec, layer: LayerSpec, hidden: int) -> None:
        count, size = experts.count, experts.size
        self.router = Linear(hidden, [count])
        self.experts_gate_up = Linear(hidden, [size] * 2 * count, layer.experts_gate_up)
        self.experts_down = Linear(size, [hidden] * count, layer.experts_down)
        if shared := experts.shared_size:
            self.shared_gate_up = Linear(hidden, [shared] * 2, layer.shared_gate_up)
            self.shared_down = Linear(shared, [hidden], layer.shared_down)

    def attend(self, x: Tensor, rotary: Tensor, positions: Tensor | None) -> Tensor:
        if (latent := self.latent) is None or positions is None:
            return super().attend(x, rotary, positions)
        scaling = self.scaling or QueryScaling(beta=0, length=1)
        activations = self.q_up(self.q_norm(self.q_down(x))), self.kv_down(x), rotary
        weights = self.kv_norm.weight, self.kv_up.key_weight, self.kv_up.value_weight
        return self.latent_attention(
            [*activations, *weights, positions],
            heads=self.heads,
            interleaved=latent.interleaved,
            epsilon=latent.norm_epsilon,
            softmax_scale=latent.softmax_scale,
            query_scale_beta=scaling.beta,
            query_scale_length=scaling.length,
        )

    def latent_attention(self, inputs: list[Tensor], **attributes: float) -> Tensor:
        return as_single_node(LATENT_ATTENTION, inputs, width=self.out.inputs, **attributes)

    def feed_forward(self, x: Tensor) -> Tensor:
        if self.experts is None:
            return super().feed_forward(x)
        routed = self.routed(x, self.router(x), self.experts)
        if not self.experts.shared_size:
            return routed
        return routed + gated_mlp(x, self.shared_gate_up, self.shared_down, self.activation)

    def routed(self, x: Tensor, router_logits: Tensor, experts: ExpertsSpec) -> Tensor:
        [gemm], stacks = self.experts_down.gemms, (self.experts_gate_up, self.experts_down)
        return as_single_node(
            gemm.format.experts,
            [x, router_logits, *(tensor for each in stacks for tensor in each.tensors_of(gemm))],
            width=x.shape[1],
            chosen=experts.chosen,
            expert_size=experts.size,
            routed_scale=experts.routed_scale,
            **gemm.format.attributes,
        )

    def mask_and_scale(self, q: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        if scaling := self.scaling:
            periods = (positions.float().unsqueeze(1) / scaling.length).floor()
            q = q * (torch.log(periods + 1) * scaling.beta + 1)
        distance = positions.unsqueeze(1) - positions
        return q, (distance >= 0) & (distance < self.window) if self.window else distance >= 0


class Expert(nn.Module):
    """One of a layer's experts. Its weights are its own rows of that layer's two stacks."""

    def __init__(self, hidden: int, size: int, format_name: str) -> None:
        super().__init__()
        self.experts_gate_up = Linear(hidden, [size] * 2, format_name)
        self.experts_down = Linear(size, [hidden], format_name)

    def forward(self, x: Tensor) -> Tensor:
        return gated_mlp(x, self.experts_gate_up, self.experts_down, "silu")


class Head(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.norm = Norm(spec.hidden_size, spec.norm_epsilon)
        self.head = Linear(spec.hidden_size, [spec.vocab_size], spec.head_format)

    def forward(self, hidden: Tensor, sample_rows: Tensor) -> Tensor:
        logits: Tensor = self.head(functional.embedding(sample_rows, self.norm(hidden)))
        return logits
