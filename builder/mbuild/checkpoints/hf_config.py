"""Reads config.json, the config of the Hugging Face layout."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mbuild.checkpoints.config import (
    DEFAULT_POSITIONS,
    Config,
    check_heads,
    cycled_windows,
    layer_count,
    read_activation,
    refuse_large_4,
)
from mbuild.checkpoints.experts_config import with_mistral4_experts, with_mixtral_experts
from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.hf_rope import read_rope
from mbuild.checkpoints.latent_config import hf_rotary_share, with_hf_latent
from mbuild.checkpoints.quantization import read_quantization
from mbuild.checkpoints.vision_config import read_hf_vision
from mbuild_runtime.format.spec import DecoderSpec, LayerSpec


@dataclass(frozen=True)
class _Family:
    """transformers' defaults for one model type. None means that other keys decide the value."""

    vocab_size: int = 32000
    mlp_size: int = 14336
    layers: int = 32
    kv_heads: int | None = 8
    head_dim: int | None = None
    norm_epsilon: float = 1e-6
    window: int = 4096
    eos: int | None = 2


_FAMILIES = {
    "mistral": _Family(),
    "ministral": _Family(),
    "ministral3": _Family(131072, layers=34, head_dim=128, norm_epsilon=1e-5, window=0),
    "mixtral": _Family(norm_epsilon=1e-5, window=0),
    "mistral4": _Family(131072, 12288, layers=36, kv_heads=None, window=0),
    "llama": _Family(mlp_size=11008, kv_heads=None, window=0),
    "qwen2": _Family(151936, 22016, kv_heads=32, eos=None),
}
_WITH_VISION = {"mistral3": "mistral", "llava": "llama"}
"""The model types that have an image encoder, each with its decoder's default type."""

_HARMLESS = [
    "_attn_implementation_autoset",
    "_name_or_path",
    "attention_dropout",
    "attn_implementation",
    "bos_token_id",
    "chunk_size_feed_forward",
    "dtype",
    "initializer_range",
    "is_composition",
    "is_llama_config",
    "max_window_layers",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "pretraining_tp",
    "return_dict",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "use_cache",
    "use_sliding_window",
]
_VISION = [
    "ignore_index",
    "image_seq_length",
    "image_token_id",
    "image_token_index",
    "multimodal_projector_bias",
    "projector_hidden_act",
    "spatial_merge_size",
    "vision_config",
    "vision_feature_layer",
    "vision_feature_select_strategy",
]


def read_hf_config(path: Path) -> Config:
    outer = text = Fields.read(path)
    refuse_large_4(outer)
    kind = _model_type(outer, *_FAMILIES, *_WITH_VISION)
    if has_vision := kind in _WITH_VISION:
        text = outer.block("text_config") or outer.fail("text_config", "is missing")
        refuse_large_4(text)
        # The outer object may repeat the decoder's keys, which transformers ignores too.
        outer.ignore(*_VISION, *text.keys())
        if text.states("rope_parameters") or text.states("rope_theta"):
            outer.ignore("rope_parameters", "rope_scaling", "rope_theta")
        kind = _model_type(text, *_FAMILIES) if text.states("model_type") else _WITH_VISION[kind]
    spec = _read_decoder(kind, text, outer)
    vision = partial(read_hf_vision, outer, spec.norm_epsilon, _HARMLESS) if has_vision else None
    config = Config(spec, read_quantization(outer, text, separate_files=True), vision)
    for fields in dict.fromkeys((outer, text)):
        fields.ignore(*_HARMLESS)
        fields.finish(strict=False)
    return config


def _model_type(fields: Fields, *known: str) -> str:
    kind, classes = fields.get("model_type"), fields.items("architectures")
    if kind not in known:
        fields.fail(
            "model_type",
            f"is {json.dumps(kind)}{''.join(f' ({name})' for name in classes)}, an architecture "
            f"that mbuild does not support. It supports {', '.join(known)}",
        )
    generators = tuple(
        f"{family}{task}"
        for family in (*_FAMILIES, *_WITH_VISION, "pixtral")
        for task in ("forcausallm", "forconditionalgeneration", "model")
    )
    for name in classes:
        if not str(name).lower().endswith(generators):  # a trainer may add a prefix, such as FSDP
            fields.fail("architectures", f"names {name}, which mbuild does not support")
    return str(kind)


def _read_decoder(kind: str, text: Fields, outer: Fields) -> DecoderSpec:
    family = _FAMILIES[kind]
    hidden, heads = text.count("hidden_size", 4096), text.count("num_attention_heads", 32)
    positions = text.count("max_position_embeddings", DEFAULT_POSITIONS)
    rope = read_rope(text, kind, positions, hf_rotary_share(text) if kind == "mistral4" else 1)
    text.choice("is_causal", True)
    text.choice("qkv_bias", kind == "qwen2")
    # A stated null means one KV head for each head, whatever the family's default.
    kv_heads = (family.kv_heads if "num_key_value_heads" not in text else None) or heads
    eos = [*text.items("eos_token_id"), *outer.items("eos_token_id")]
    if family.eos and "eos_token_id" not in text and not eos:
        eos = [family.eos]
    spec = DecoderSpec(
        vocab_size=text.count("vocab_size", family.vocab_size),
        hidden_size=hidden,
        mlp_size=text.count("intermediate_size", family.mlp_size),
        heads=heads,
        kv_heads=text.count("num_key_value_heads", kv_heads),
        head_dim=text.count("head_dim", family.head_dim or hidden // heads),
        norm_epsilon=text.number("rms_norm_eps", family.norm_epsilon),
        activation=read_activation(text, "hidden_act", "silu"),
        rope_theta=rope.theta,
        yarn=rope.yarn,
        interpolation=rope.interpolation,
        query_scaling=rope.query_scaling,
        qkv_bias=kind == "qwen2",
        tied_head=text.flag("tie_word_embeddings") | outer.flag("tie_word_embeddings"),
        max_positions=positions,
        eos_token_ids=tuple(sorted({text.as_count("eos_token_id", t, minimum=0) for t in eos})),
        layers=_layers(text, kind, layer_count(text, "num_hidden_layers", family.layers)),
    )
    if kind == "mixtral":
        spec = with_mixtral_experts(spec, text)
    elif kind == "mistral4":
        spec = with_mistral4_experts(with_hf_latent(spec, text, rope.softmax_gain), text)
    check_heads(text, spec, "num_key_value_heads")
    return spec


def _layers(text: Fields, kind: str, count: int) -> tuple[LayerSpec, ...]:
    interleaved = text.get("interleaved_sliding_window") is not None
    if "sliding_window" in text:
        layers = cycled_windows(text, "sliding_window", count)
    else:
        layers = (LayerSpec(text.get("sliding_window", _FAMILIES[kind].window)),) * count
    if interleaved:
        layers = cycled_windows(text, "interleaved_sliding_window", count)

    slides = [True] * count
    if kind == "qwen2":
        first = text.count("max_window_layers", 28, minimum=0)
        slides = [layer >= first for layer in range(count)]
        if not text.flag("use_sliding_window"):
            layers = (LayerSpec(0),) * count
    if types := text.items("layer_types"):
        slides = _sliding_layers(text, types, count)
        if interleaved and slides != [layer.window > 0 for layer in layers]:
            text.fail("layer_types", "contradicts interleaved_sliding_window")
    return tuple(
        layer if slide else LayerSpec(0) for layer, slide in zip(layers, slides, strict=True)
    )


def _sliding_layers(text: Fields, types: list[object], count: int) -> list[bool]:
    if len(types) != count:
        text.fail("layer_types", f"has {len(types)} entries for {count} layers")
    for entry in types:
        if entry not in ("full_attention", "sliding_attention"):
            text.fail("layer_types", f"holds {json.dumps(entry)}, which mbuild doesn't implement")
    return [entry == "sliding_attention" for entry in types]
