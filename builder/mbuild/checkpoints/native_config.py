"""Reads params.json, the config of Mistral's own layout."""

from functools import partial
from pathlib import Path

from mbuild.checkpoints.config import (
    DEFAULT_POSITIONS,
    Config,
    check_heads,
    cycled_windows,
    layer_count,
    read_activation,
    read_query_scaling,
    refuse_large_4,
    yarn_gain,
)
from mbuild.checkpoints.experts_config import with_native_experts
from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.latent_config import with_native_latent
from mbuild.checkpoints.quantization import read_quantization
from mbuild.checkpoints.vision_config import read_native_vision
from mbuild.utils.progress import note
from mbuild_runtime.format.spec import DecoderSpec, LayerSpec, Yarn

_WINDOW_KEYS = (
    "sliding_window",
    "_sliding_window",
    "ragged_attention",
    "interleaved_sliding_window",
)
_EOS = 2


def read_native_config(path: Path) -> Config:
    fields = Fields.read(path)
    refuse_large_4(fields)
    hidden, heads = fields.count("dim"), fields.count("n_heads")
    layers = _layers(fields)
    # Mistral 7B v0.1 states no theta, and mistral-inference knew it by its window.
    default_theta = 1e4 if all(layer.window for layer in layers) else 1e6
    spec = DecoderSpec(
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=fields.count("hidden_dim"),
        heads=heads,
        kv_heads=fields.count("n_kv_heads", heads),
        head_dim=fields.count("head_dim", hidden // heads),
        norm_epsilon=fields.number("norm_eps"),
        rope_theta=fields.number("rope_theta", default_theta),
        yarn=_yarn(fields.block("yarn") if fields.get("yarn") else None),
        query_scaling=read_query_scaling(fields),
        qkv_bias=False,
        tied_head=fields.flag("tied_embeddings"),
        max_positions=fields.count(
            "max_position_embeddings", fields.count("max_seq_len", DEFAULT_POSITIONS)
        ),
        eos_token_ids=(_EOS,),
        layers=layers,
        activation=read_activation(fields, "activation", "silu"),
    )
    spec = with_native_experts(with_native_latent(spec, fields), fields)
    check_heads(fields, spec, "n_kv_heads")
    if not fields.states("max_position_embeddings") and not fields.states("max_seq_len"):
        note(
            f"{path.name} states no context length, so the engine will take "
            f"{DEFAULT_POSITIONS:,} tokens. --max-model-len sets a shorter one when it runs"
        )
    vision = fields.block("vision_encoder")
    if multimodal := fields.block("multimodal"):
        vision = vision or multimodal.block("vision_encoder_args")
        multimodal.finish()
    # Beside a config.json, the quantizers' own files describe the Hugging Face layout.
    alone = not path.with_name("config.json").exists()
    quantization = read_quantization(fields, separate_files=alone)
    config = Config(spec, quantization, partial(read_native_vision, vision) if vision else None)
    fields.choice("model_type", "transformer", "mistral")
    fields.choice("causal", True)
    # mistral-finetune leaves `lora` in a checkpoint that it has merged.
    fields.ignore("max_batch_size", "dtype", "lora")
    fields.finish(strict=False)
    return config


def _layers(fields: Fields) -> tuple[LayerSpec, ...]:
    stated = [key for key in _WINDOW_KEYS if fields.get(key) is not None]
    if len(stated) > 1:
        fields.fail(stated[0], f"and {stated[1]} both give the windows: keep one")
    return cycled_windows(fields, (*stated, "sliding_window")[0], layer_count(fields, "n_layers"))


def _yarn(block: Fields | None) -> Yarn | None:
    if block is None:
        return None
    factor = block.number("factor")
    yarn = Yarn(
        factor=factor,
        original_length=block.count("original_max_position_embeddings"),
        beta_fast=block.number("beta", 32),
        beta_slow=block.number("alpha", 1),
        amplitude=yarn_gain(factor) if block.flag("apply_scale", True) else 1.0,
    )
    block.finish()
    return yarn
