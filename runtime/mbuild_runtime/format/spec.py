"""The one description of a decoder that every checkpoint layout is read into."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, Self

Activation = Literal["silu", "gelu", "gelu_tanh"]
"""An activation function. `gelu` is exact, and `gelu_tanh` is its tanh approximation."""


@dataclass(frozen=True)
class Yarn:
    """The settings of YaRN, which stretches RoPE to a longer context."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    amplitude: float
    """The factor by which RoPE's cosines and sines are multiplied."""
    truncate: bool = True
    """Whether the range of interpolated channels is rounded outwards to whole channels."""


@dataclass(frozen=True)
class Interpolation:
    """Divides RoPE's frequencies by `factor`: all of them, or only the low ones as Llama 3 does."""

    factor: float
    wavelengths: tuple[float, float] | None = None
    """A frequency is kept up to the first wavelength, and is fully divided from the second on."""


@dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by 1 + beta * ln(1 + position // length)."""

    beta: float
    length: int


@dataclass(frozen=True)
class LayerSpec:
    """What may differ between one decoder layer and the next."""

    window: int
    """How many keys a query attends to, its own included. 0 is full attention."""
    qkv: str = "bf16"
    out: str = "bf16"
    gate_up: str = "bf16"
    down: str = "bf16"

    @property
    def weight_formats(self) -> dict[str, str]:
        """The name of each linear layer's weight format, by that layer's name."""
        return {"qkv": self.qkv, "out": self.out, "gate_up": self.gate_up, "down": self.down}


@dataclass(frozen=True)
class LayerGroups:
    """The KV cache groups. Each has one window and equally many layers, so a page fits any."""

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
    """The epsilon of the projector's norm, or None if it has no norm."""
    projector_bias: bool
    activation: Activation = "silu"
    projector_activation: Activation = "gelu"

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
        """The number of cells in the largest image."""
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
    """The type of the KV cache. FP8 is e4m3, with a checkpoint's scales folded into the weights."""
    vision: VisionSpec | None = None
    tp: int = 1
    """How many ranks share each layer's heads and MLP channels."""
    weight_only: bool = False
    """Whether the checkpoint says that its FP8 layers take unquantized activations."""
    activation: Activation = "silu"
    interpolation: Interpolation | None = None

    def one_rank(self) -> Self:
        """Returns the decoder that one rank runs: its share of the heads and MLP channels."""
        heads, kv_heads = self.heads // self.tp, max(self.kv_heads // self.tp, 1)
        return replace(
            self, heads=heads, kv_heads=kv_heads, mlp_size=self.mlp_size // self.tp, tp=1
        )

    @property
    def groups(self) -> LayerGroups:
        return LayerGroups.of([layer.window for layer in self.layers])

    @property
    def flops_per_token(self) -> int:
        """The arithmetic of the layers' GEMMs for one token."""
        outputs = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size
        return 2 * len(self.layers) * self.hidden_size * outputs
