"""The file and tensor names of the two checkpoint layouts: Mistral's own and Hugging Face's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mbuild.checkpoints.config import Config
from mbuild.checkpoints.hf_config import read_hf_config
from mbuild.checkpoints.native_config import read_native_config
from mbuild.models.encoder import PREFIX
from mbuild.models.linear import holds_experts
from mbuild_runtime.format.spec import ExpertsSpec


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    config_file: str
    read_config: Callable[[Path], Config]
    weights_stem: str
    modules: dict[str, tuple[str, ...]]
    """Maps each of mbuild's modules to the stored modules that are stacked into it.

    In those names, {} stands for the number of each expert in turn.
    """
    respellings: tuple[tuple[str, str], ...]
    """Patterns and replacements that lead, one after another, to Mixtral's names."""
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

    def stored_modules(self, module: str, experts: ExpertsSpec | None = None) -> list[str]:
        """Without `experts`, a stack of experts has only the first one's names."""
        layer, dot, name = module.rpartition(".")
        if not module.startswith(PREFIX):
            numbers = range(experts.count if experts and holds_experts(module) else 1)
            return [layer + dot + each.format(n) for n in numbers for each in self.modules[name]]
        if "layers" in layer:
            stem = f"{self.tower}.transformer.{layer.removeprefix(PREFIX)}"
            return [f"{stem}.{stored}" for stored in self.tower_layer[name]]
        ends = {"patches": f"{self.tower}.patch_conv", "norm": f"{self.tower}.ln_pre"}
        return [(ends | self.projector)[name]]

    def spellings(self, stored: str) -> list[str]:
        """Returns every name that checkpoints use for a stored module. Mixtral's is the last."""
        names = [stored]
        for pattern, replacement in self.respellings:
            respelt = [re.sub(pattern, replacement, name) for name in names]
            names = list(dict.fromkeys(names + respelt))
        return names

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
        "q_down": ("attention.wq_a",),
        "q_norm": ("attention.q_a_norm",),
        "q_up": ("attention.wq_b",),
        "kv_down": ("attention.wkv_a_with_mqa",),
        "kv_norm": ("attention.kv_a_norm",),
        "kv_up": ("attention.wkv_b",),
        "router": ("gate",),
        "experts_gate_up": ("experts.{}.w1", "experts.{}.w3"),
        "experts_down": ("experts.{}.w2",),
        "shared_gate_up": ("shared_experts.w1", "shared_experts.w3"),
        "shared_down": ("shared_experts.w2",),
        "norm": ("norm",),
        "head": ("output",),
    },
    respellings=((r"\.(gate$|experts\.)", r".feed_forward.\1"),),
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
        "q_down": ("self_attn.q_a_proj",),
        "q_norm": ("self_attn.q_a_layernorm",),
        "q_up": ("self_attn.q_b_proj",),
        "kv_down": ("self_attn.kv_a_proj_with_mqa",),
        "kv_norm": ("self_attn.kv_a_layernorm",),
        "kv_up": ("self_attn.kv_b_proj",),
        "router": ("mlp.gate",),
        "experts_gate_up": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        "experts_down": ("mlp.experts.{}.down_proj",),
        "shared_gate_up": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        "shared_down": ("mlp.shared_experts.down_proj",),
        "norm": ("norm",),
        "head": ("lm_head",),
    },
    respellings=(
        (r"\.mlp\.(gate$|experts\.)", r".block_sparse_moe.\1"),
        (r"(?<=\d\.)gate_proj$", "w1"),
        (r"(?<=\d\.)down_proj$", "w2"),
        (r"(?<=\d\.)up_proj$", "w3"),
    ),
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
