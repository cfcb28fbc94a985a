"""The file and tensor names of the two checkpoint layouts: Mistral's own and Hugging Face's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.hf_config import read_hf_config
from mbuild.checkpoints.native_config import read_native_config
from mbuild.models.encoder import PREFIX


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    config_file: str
    read_config: Callable[[Path], Config]
    weights_stem: str
    modules: dict[str, tuple[str, ...]]
    """Maps each of mbuild's modules to the stored modules that are stacked into it."""
    prefix: re.Pattern[str]
    """Matches the optional prefix of the decoder's tensor names."""
    tower: str
    """The prefix of the encoder's patch convolution, first norm and layers."""
    tower_layer: dict[str, tuple[str, ...]]
    projector: dict[str, str]
    kv_scales: tuple[str, ...]
    """The names within a layer of its key or value scale, in which {} stands for k or v."""
    rotates_neighbours: bool
    """Whether RoPE pairs channels 2i and 2i + 1. The engine pairs i and i + head_dim / 2."""

    @property
    def index_file(self) -> str:
        return f"{self.weights_stem}.safetensors.index.json"

    def stored_modules(self, module: str) -> list[str]:
        layer, dot, name = module.rpartition(".")
        if not module.startswith(PREFIX):
            return [f"{layer}{dot}{stored}" for stored in self.modules[name]]
        if "layers" in layer:
            stem = f"{self.tower}.transformer.{layer.removeprefix(PREFIX)}"
            return [f"{stem}.{stored}" for stored in self.tower_layer[name]]
        ends = {"patches": f"{self.tower}.patch_conv", "norm": f"{self.tower}.ln_pre"}
        return [(ends | self.projector)[name]]

    def kv_scale_names(self, which: str) -> list[str]:
        return [name.format(which) for name in self.kv_scales]

    def is_vision(self, stored: str) -> bool:
        return stored.startswith(
            tuple(f"{stem}." for stem in (self.tower, *self.projector.values()))
        )


_NATIVE_LAYER: dict[str, tuple[str, ...]] = {
    "attention_norm": ("attention_norm",),
    "qkv": ("attention.wq", "attention.wk", "attention.wv"),
    "out": ("attention.wo",),
    "mlp_norm": ("ffn_norm",),
    "gate_up": ("feed_forward.w1", "feed_forward.w3"),
    "down": ("feed_forward.w2",),
}

NATIVE = Layout(
    name="native",
    config_file="params.json",
    read_config=read_native_config,
    weights_stem="consolidated",
    modules={
        "embedding": ("tok_embeddings",),
        **_NATIVE_LAYER,
        "norm": ("norm",),
        "head": ("output",),
    },
    prefix=re.compile("^"),
    tower="vision_encoder",
    tower_layer=_NATIVE_LAYER,
    projector={
        "projector_norm": "pre_mm_projector_norm",
        "merger": "patch_merger.merging_layer",
        "adapter_in": "vision_language_adapter.w_in",
        "adapter_out": "vision_language_adapter.w_out",
    },
    kv_scales=(
        "attention.{}_fake_quantizer.qscale_act",
        "attention.{}_scale",
        "attention.kv_fake_quantizer.qscale_act",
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
    tower="vision_tower",
    tower_layer=_NATIVE_LAYER
    | {
        "qkv": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "out": ("attention.o_proj",),
        "gate_up": ("feed_forward.gate_proj", "feed_forward.up_proj"),
        "down": ("feed_forward.down_proj",),
    },
    projector={
        "projector_norm": "multi_modal_projector.norm",
        "merger": "multi_modal_projector.patch_merger.merging_layer",
        "adapter_in": "multi_modal_projector.linear_1",
        "adapter_out": "multi_modal_projector.linear_2",
    },
    kv_scales=(
        "self_attn.{}_scale",
        "self_attn.attn.{}_scale",
        "self_attn.{0}_proj.{0}_scale",
        "self_attn.{}_proj.output_scale",
        "self_attn.kv_scale",
    ),
    rotates_neighbours=False,
)

# Native first: Ministral-8B's config.json understates its context, and its params.json does not.
LAYOUTS = (NATIVE, HUGGING_FACE)
