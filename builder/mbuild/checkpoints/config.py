"""The result of reading a config, and the helpers that both checkpoint layouts use."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.quantization.scheme import Quantization
from mbuild_runtime import _core
from mbuild_runtime.format.spec import Activation, DecoderSpec, LayerSpec, QueryScaling, VisionSpec

DEFAULT_POSITIONS = 131_072
_MAX_LAYERS = 1024
_LARGE_4_KEYS = (
    "dsa",
    "nope",
    "kv_sharing",
    "lerope",
    "ssmax_scaling",
    "softmax_tanh_gating",
    "mtp",
)
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    **dict.fromkeys(_TANH_GELUS, "gelu_tanh"),
}
"""The activations, by their names in transformers."""


@dataclass(frozen=True)
class Config:
    spec: DecoderSpec
    """The decoder, with BF16 layers and a tied head if allowed. The stored tensors may change both.
    """
    quantization: Quantization | None
    read_vision: Callable[[], VisionSpec] | None
    """Reads the encoder's config. --text-only skips it, so an unsupported encoder is no obstacle.
    """


def layer_count(fields: Fields, key: str, default: int | None = None) -> int:
    if (layers := fields.count(key, default)) > _MAX_LAYERS:
        fields.fail(key, f"is {layers}, and mbuild builds at most {_MAX_LAYERS} layers")
    return layers


def read_activation(fields: Fields, key: str, default: Activation) -> Activation:
    return _ACTIVATIONS[fields.choice(key, *dict.fromkeys([default, *_ACTIVATIONS]))]


def read_query_scaling(fields: Fields) -> QueryScaling | None:
    if not fields.get("llama_4_scaling") or (block := fields.block("llama_4_scaling")) is None:
        return None
    beta, length = block.number("beta", zero=True), block.count("original_max_position_embeddings")
    block.finish()
    return QueryScaling(beta, length) if beta else None


def cycled_windows(fields: Fields, key: str, layers: int) -> tuple[LayerSpec, ...]:
    """Reads windows from null, a number, a list or a comma-separated string.

    Layer N takes entry N modulo the number of entries.
    """
    value = fields.get(key)
    entries = value.split(",") if isinstance(value, str) else fields.items(key) or [None]
    if layers % len(entries):
        fields.fail(key, f"has {len(entries)} entries, which do not divide the {layers} layers")
    cycle = tuple(LayerSpec(_window(fields, key, entry)) for entry in entries)
    return cycle * (layers // len(cycle))


def _window(fields: Fields, key: str, entry: Any) -> int:
    if isinstance(entry, str):
        text = entry.strip()
        if text.lower() in ("null", "none"):
            return 0
        entry = int(text) if text.isdecimal() else text
    return 0 if entry is None else fields.as_count(key, entry)


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def refuse_large_4(fields: Fields) -> None:
    for key in _LARGE_4_KEYS:
        if fields.get(key):
            fields.fail(key, "is a feature of Mistral Large 4, which mbuild does not implement")


def check_heads(fields: Fields, spec: DecoderSpec, kv_heads_key: str) -> None:
    if spec.latent:  # its sizes are checked where they are read
        return
    if spec.heads % spec.kv_heads:
        fields.fail(kv_heads_key, f"is {spec.kv_heads}, which does not divide {spec.heads} heads")
    if spec.head_dim % 16 or spec.head_dim > _core.MAX_HEAD_DIM:
        fields.fail(
            "head_dim",
            f"is {spec.head_dim}, and the kernels take multiples of 16 up to {_core.MAX_HEAD_DIM}",
        )
