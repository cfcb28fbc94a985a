"""The two checkpoint layouts, as data."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.hf_config import read_hf_config
from mbuild.checkpoints.native_config import read_native_config


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    config_file: str
    read_config: Callable[[Path], Config]
    weights_stem: str
    modules: dict[str, tuple[str, ...]]
    """For each of our modules, the stored ones that are stacked into it."""
    prefix: re.Pattern[str]
    """What may stand before those names."""
    vision: re.Pattern[str]
    rotates_neighbours: bool
    """RoPE pairs channels 2i and 2i + 1, where the engine pairs i and i + head_dim / 2."""

    @property
    def index_file(self) -> str:
        return f"{self.weights_stem}.safetensors.index.json"

    def stored_modules(self, module: str) -> list[str]:
        layer, dot, name = module.rpartition(".")
        return [f"{layer}{dot}{stored}" for stored in self.modules[name]]


NATIVE = Layout(
    name="native",
    config_file="params.json",
    read_config=read_native_config,
    weights_stem="consolidated",
    modules={
        "embedding": ("tok_embeddings",),
        "attention_norm": ("attention_norm",),
        "qkv": ("attention.wq", "attention.wk", "attention.wv"),
        "out": ("attention.wo",),
        "mlp_norm": ("ffn_norm",),
        "gate_up": ("feed_forward.w1", "feed_forward.w3"),
        "down": ("feed_forward.w2",),
        "norm": ("norm",),
        "head": ("output",),
    },
    prefix=re.compile("^"),
    vision=re.compile(
        r"(vision_encoder|vision_language_adapter|patch_merger|pre_mm_projector_norm)\."
    ),
    rotates_neighbours=True,
)

HUGGING_FACE = Layout(
    name="Hugging Face",
    config_file="config.json",
    read_config=read_hf_config,
    weights_stem="model",
    modules={
        "embedding": ("embed_tokens",),
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
        "norm": ("norm",),
        "head": ("lm_head",),
    },
    prefix=re.compile(r"^((model|language_model)\.)*"),
    vision=re.compile(r"(vision_tower|multi_modal_projector)\."),
    rotates_neighbours=False,
)

# Native first: Ministral-8B's config.json understates its context, and its params.json does not.
LAYOUTS = (NATIVE, HUGGING_FACE)
