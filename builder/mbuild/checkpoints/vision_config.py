"""Reads the image encoder's config, in either layout."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mbuild.checkpoints.config import layer_count, read_activation
from mbuild.checkpoints.fields import Fields
from mbuild.utils.progress import note
from mbuild_runtime import _core
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.tokenizer.choose import TEKKEN

_MAX_PATCHES = 2**17


def read_native_vision(block: Fields) -> VisionSpec:
    merger = block.choice("mm_projector_id", "", "patch_merge") == "patch_merge"
    merge_size = block.count("spatial_merge_size", 1)
    if merge_size > 1 and not merger:
        block.fail("spatial_merge_size", 'needs mm_projector_id to be "patch_merge"')
    vision = _tower(
        block,
        rope_theta=block.number("rope_theta", 1e4),
        max_image_size=block.count("max_image_size", block.count("image_size", 1024)),
        merge_size=merge_size,
        merger=merger,
        projector_norm_epsilon=1e-5 if block.flag("add_pre_mm_projector_layer_norm") else None,
        projector_bias=block.flag("adapter_bias", True),
    )
    block.ignore("image_token_id", "image_break_token_id", "image_end_token_id")
    block.finish(strict=False)
    return vision


def read_hf_vision(outer: Fields, norm_epsilon: float, harmless: list[str]) -> VisionSpec:
    block = outer.block("vision_config") or outer.fail("vision_config", "is missing")
    block.choice("model_type", "pixtral")
    outer.choice("vision_feature_select_strategy", "full")
    theta = block.number("rope_theta", 1e4)
    if rope := block.block("rope_parameters"):
        rope.choice("rope_type", "default", "axial")
        rope.choice("type", "default", "axial")
        theta = rope.number("rope_theta", theta)
        rope.finish()
    merger = outer.get("model_type") == "mistral3"
    vision = _tower(
        block,
        rope_theta=theta,
        max_image_size=block.count("image_size", 1024),
        merge_size=outer.count("spatial_merge_size", 2) if merger else 1,
        merger=merger,
        projector_norm_epsilon=norm_epsilon if merger else None,
        projector_bias=outer.flag("multimodal_projector_bias", not merger),
        activation=read_activation(block, "hidden_act", "gelu"),
        projector_activation=read_activation(outer, "projector_hidden_act", "gelu"),
    )
    outer.refuse_misspellings()
    if not merger and not outer.states("vision_feature_layer"):
        outer.fail("vision_feature_layer", "is missing, so it is -2, and mbuild implements only -1")
    outer.choice("vision_feature_layer", -1, [-1], vision.layers, [vision.layers])
    if vision.activation != "silu":
        note(
            f"the vision tower will use {vision.activation}, as it does in transformers with this "
            "config. Mistral trained its own towers with SiLU, and early conversions of them say "
            'GELU by mistake. If this is one, set vision_config.hidden_act to "silu"'
        )
    # transformers derives head_dim here, whatever the file says.
    block.ignore(*harmless, "head_dim", "tie_word_embeddings", "vocab_size")
    block.finish(strict=False)
    return vision


def with_tekkens_image_size(vision: VisionSpec, checkpoint: Path) -> VisionSpec:
    """Takes an image's longest side from tekken.json, as mistral-common does."""
    if not (checkpoint / TEKKEN).is_file():
        return vision
    tekken = Fields.read(checkpoint / TEKKEN)
    if not (image := tekken.block("image") or tekken.block("multimodal")):
        return vision
    stated = image.count("image_patch_size"), image.count("spatial_merge_size", 1)
    if stated != (vision.patch_size, vision.merge_size):
        note(f"{TEKKEN}'s patch and merge sizes {stated} are not the model's: using the model's")
        return vision
    return _checked(image, replace(vision, max_image_size=image.count("max_image_size")))


def _tower(block: Fields, **rest: Any) -> VisionSpec:
    block.choice("num_channels", 3)
    vision = VisionSpec(
        hidden_size=block.count("hidden_size", 1024),
        mlp_size=block.count("intermediate_size", 4096),
        layers=layer_count(block, "num_hidden_layers", 24),
        heads=block.count("num_attention_heads", 16),
        patch_size=block.count("patch_size", 16),
        **rest,
    )
    if vision.hidden_size % (4 * vision.heads) or vision.head_dim > _core.MAX_HEAD_DIM:
        block.fail(
            "hidden_size", f"must give each head a multiple of 4, up to {_core.MAX_HEAD_DIM}"
        )
    return _checked(block, vision)


def _checked(block: Fields, vision: VisionSpec) -> VisionSpec:
    if vision.max_cells * vision.cell_patches > _MAX_PATCHES:
        key = "max_image_size" if "max_image_size" in block else "image_size"
        block.fail(key, f"makes more than {_MAX_PATCHES:,} patches of an image")
    return vision
