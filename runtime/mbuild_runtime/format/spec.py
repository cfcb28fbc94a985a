"""The one description of a decoder that every checkpoint layout is read into."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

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


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of SwiGLU experts. A token's weights are the softmax of its largest logits."""

    count: int
    chosen: int
    size: int
    """The number of channels in one expert."""
    shared_size: int = 0
    """The number of channels in the shared expert, which every token takes. 0 is none."""
    routed_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Latent attention. A head of a query or key is its plain channels, then its rotary ones."""

    query_rank: int
    size: int
    """The number of channels in the latent, from which each head's key and value are projected."""
    rotary_dim: int
    value_dim: int
    softmax_scale: float
    norm_epsilon: float
    interleaved: bool = True
    """Whether RoPE pairs channels 2i and 2i + 1."""


def stacked_format(formats: Sequence[str]) -> str:
    """Returns the format of a linear layer whose stacked projections have these formats."""
    return formats[0] if len(set(formats)) == 1 else "+".join(formats)


def projection_formats(stacked: str, projections: int) -> list[str]:
    """Returns the format of each projection. It is the inverse of `stacked_format`."""
    return stacked.split("+") if "+" in stacked else [stacked] * projections


@dataclass(frozen=True)
class LayerSpec:
    """What may differ between one decoder layer and the next.

    A linear layer whose projections differ in format lists them all, as in "fp8+fp8+bf16".
    The format is empty if the layer has no such linear layer.
    """

    window: int
    """How many keys a query attends to, its own included. 0 is full attention."""
    qkv: str = "bf16"
    out: str = "bf16"
    gate_up: str = "bf16"
    down: str = "bf16"
    q_down: str = ""
    q_up: str = ""
    kv_down: str = ""
    experts_gate_up: str = ""
    experts_down: str = ""
    """One op runs all of a layer's experts, so this equals `experts_gate_up`."""
    shared_gate_up: str = ""
    shared_down: str = ""

    def with_latent_attention(self) -> Self:
        return replace(self, qkv="", q_down="bf16", q_up="bf16", kv_down="bf16")

    def with_experts(self, experts: ExpertsSpec) -> Self:
        shared = "bf16" if experts.shared_size else ""
        routed = replace(self, gate_up="", down="", experts_gate_up="bf16", experts_down="bf16")
        return replace(routed, shared_gate_up=shared, shared_down=shared)

    @property
    def weight_formats(self) -> dict[str, str]:
        """The name of each linear layer's weight format, by that layer's name."""
        return {name: each for name, each in vars(self).items() if each and name != "window"}

    def with_formats(self, choose: Callable[[str], str]) -> Self:
        """Returns the layer in the formats that `choose` gives for its linear layers' names."""
        formats: dict[str, Any] = {name: choose(name) for name in self.weight_formats}
        return replace(self, **formats)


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
    embedding_format: str = "bf16"
    """BF16 or symmetric int8."""
    head_format: str = "bf16"
    """A tied head has the embedding's format."""
    experts: ExpertsSpec | None = None
    latent: LatentSpec | None = None
    """With latent attention, `kv_heads` is 1, and `head_dim` is the size of a query's head."""

    @property
    def weight_formats(self) -> dict[str, str]:
        """The format of each module that may be quantized, by name. A tied head is left out."""
        formats = {"embedding": self.embedding_format}
        for n, layer in enumerate(self.layers):
            formats |= {f"layers.{n}.{name}": each for name, each in layer.weight_formats.items()}
        return formats if self.tied_head else formats | {"head": self.head_format}

    def format_of(self, module: str) -> str:
        """Returns the format of a module such as `head` or `layers.3.qkv`."""
        match module.split(".", 2):
            case ["embedding"]:
                return self.embedding_format
            case ["head"]:
                return self.head_format
            case ["layers", n, name]:
                return self.layers[int(n)].weight_formats.get(name, "bf16")
        return "bf16"

    def with_formats(self, choose: Callable[[str], str]) -> Self:
        """Returns the decoder in the formats that `choose` gives for `weight_formats`' names."""

        def layer(n: int) -> LayerSpec:
            return self.layers[n].with_formats(lambda name: choose(f"layers.{n}.{name}"))

        embedding = choose("embedding")
        return replace(
            self,
            embedding_format=embedding,
            layers=tuple(map(layer, range(len(self.layers)))),
            head_format=embedding if self.tied_head else choose("head"),
        )

    def one_rank(self) -> Self:
        """Returns the decoder that one rank runs: its share of the heads and MLP channels."""
        heads, kv_heads = self.heads // self.tp, max(self.kv_heads // self.tp, 1)
        if experts := self.experts:
            size, shared_size = experts.size // self.tp, experts.shared_size // self.tp
            experts = replace(experts, size=size, shared_size=shared_size)
        mlp_size = self.mlp_size // self.tp
        return replace(
            self, heads=heads, kv_heads=kv_heads, mlp_size=mlp_size, experts=experts, tp=1
        )

    @property
    def groups(self) -> LayerGroups:
        return LayerGroups.of([layer.window for layer in self.layers])

    @property
    def rotary_dim(self) -> int:
        return self.latent.rotary_dim if self.latent else self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def cached_key_dim(self) -> int:
        """The size of a key in the cache. A latent and its rotary key are padded to 16."""
        if self.latent is None:
            return self.head_dim
        return math.ceil((self.latent.size + self.latent.rotary_dim) / 16) * 16

    @property
    def cached_token_bytes(self) -> int:
        """The bytes that one layer caches for a token. A latent serves as the value too."""
        values = self.kv_heads * self.cached_key_dim * (1 if self.latent else 2)
        return values * (1 if self.kv_dtype == "fp8" else 2)

    @property
    def flops_per_key(self) -> int:
        """The arithmetic of one layer's attention, for one token and one key that it sees."""
        value = self.latent.size if self.latent else self.head_dim
        return 2 * self.heads * (self.cached_key_dim + value)

    @property
    def idle_parameters(self) -> int:
        """The number of weights in the experts that a token does not choose."""
        if (experts := self.experts) is None:
            return 0
        layers = sum(bool(layer.experts_down) for layer in self.layers)
        return layers * (experts.count - experts.chosen) * 3 * experts.size * self.hidden_size

    @property
    def flops_per_token(self) -> int:
        """The arithmetic of the layers' GEMMs for one token."""
        hidden, heads = self.hidden_size, self.heads
        attention = 2 * (heads + self.kv_heads) * self.head_dim * hidden
        if latent := self.latent:
            attention = latent.query_rank * (hidden + heads * self.head_dim)
            attention += (latent.size + latent.rotary_dim + heads * latent.value_dim) * hidden
            attention += latent.size * heads * (self.head_dim - latent.rotary_dim + self.value_dim)
        dense = sparse = 3 * self.mlp_size
        if experts := self.experts:
            sparse = experts.count + 3 * (experts.chosen * experts.size + experts.shared_size)
        channels = sum(sparse if layer.experts_down else dense for layer in self.layers)
        return 2 * (len(self.layers) * attention + hidden * channels)
