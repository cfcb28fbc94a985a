"""The one description of a decoder that every checkpoint layout is read into."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

Precision = Literal["bf16", "fp8", "fp8_static"]
"""Of a projection's weights. `fp8` scales activations per token, `fp8_static` by a stored scale."""


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    amplitude: float
    """Multiplies cos and sin."""


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by 1 + beta * ln(1 + position // length)."""

    beta: float
    length: int


@dataclass(frozen=True)
class LayerSpec:
    window: int
    """How many keys a query sees, its own included. 0 is full attention."""
    qkv: Precision = "bf16"
    out: Precision = "bf16"
    gate_up: Precision = "bf16"
    down: Precision = "bf16"


@dataclass(frozen=True)
class LayerGroups:
    """Layers in equal groups of one window each, so that a page fits any group."""

    windows: list[int]
    layers_per_group: int
    places: list[tuple[int, int]]
    """Each layer's group, and its slot in that group's pages."""

    @classmethod
    def of(cls, layer_windows: list[int]) -> Self:
        size = math.gcd(*Counter(layer_windows).values())
        order = sorted(range(len(layer_windows)), key=layer_windows.__getitem__)
        return cls(
            windows=[layer_windows[layer] for layer in order[::size]],
            layers_per_group=size,
            places=[divmod(order.index(layer), size) for layer in range(len(layer_windows))],
        )


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A Pixtral encoder. Each cell of merge_size x merge_size patches becomes one token."""

    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    rope_theta: float
    patch_size: int
    merge_size: int
    max_image_size: int
    merger: bool
    projector_norm_epsilon: float | None
    """None if the projector has no norm."""
    projector_bias: bool

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def patch_values(self) -> int:
        return 3 * self.patch_size**2

    @property
    def cell_patches(self) -> int:
        return self.merge_size**2

    @property
    def max_cells(self) -> int:
        """Of one image."""
        return math.ceil(self.max_image_size / (self.patch_size * self.merge_size)) ** 2


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope_theta: float
    yarn: Yarn | None
    query_scaling: QueryScaling | None
    qkv_bias: bool
    tied_head: bool
    max_positions: int
    eos_token_ids: tuple[int, ...]
    layers: tuple[LayerSpec, ...]
    kv_dtype: Literal["bf16", "fp8"] = "bf16"
    """Of the KV cache. FP8 is e4m3 with no scale, and saturates."""
    vision: VisionSpec | None = None
    tp: int = 1
    """How many ranks share each layer's heads and MLP channels."""
    weight_only: bool = False
    """The checkpoint says that its FP8 layers take unquantized activations."""

    def one_rank(self) -> Self:
        heads, kv_heads = self.heads // self.tp, max(self.kv_heads // self.tp, 1)
        return replace(
            self, heads=heads, kv_heads=kv_heads, mlp_size=self.mlp_size // self.tp, tp=1
        )

    @property
    def groups(self) -> LayerGroups:
        return LayerGroups.of([layer.window for layer in self.layers])

    @property
    def flops_per_token(self) -> int:
        """Of the layers' GEMMs."""
        outputs = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        return 2 * len(self.layers) * self.hidden_size * outputs

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "yarn": fields["yarn"] and Yarn(**fields["yarn"]),
            "query_scaling": fields["query_scaling"] and QueryScaling(**fields["query_scaling"]),
            "vision": fields["vision"] and VisionSpec(**fields["vision"]),
            "eos_token_ids": tuple(fields["eos_token_ids"]),
            "layers": tuple(LayerSpec(**layer) for layer in fields["layers"]),
        }
        return cls(**fields | nested)
