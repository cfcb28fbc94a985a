"""Quantizes miniatures with compressed-tensors itself, as llm-compressor does."""

import copy
import json

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn import functional

from support.miniature import loader
from support.parity import load_reference

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
KEPT_IN_BF16 = ["re:.*lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"]
_LARGEST_ACTIVATION = 24


def scheme(preset, *targets, **changes):
    return preset_name_to_scheme(preset, list(targets or ["Linear"])).model_copy(update=changes)


def with_weights(preset, *targets, **changes):
    """Returns a preset whose weights have other settings, such as `group_size`."""
    weights = scheme(preset).weights.model_copy(update=changes)
    return scheme(preset, *targets, weights=weights)


_BY_CHANNEL = {"strategy": "channel", "group_size": None}
FORMATS = {
    "int4": ("W4A16", {"group_size": 32}),
    "int4-g16": ("W4A16", {"group_size": 16}),
    "int4-g128": ("W4A16", {}),
    "int4-channel": ("W4A16", _BY_CHANNEL),
    "int4-asym": ("W4A16_ASYM", {"group_size": 32}),
    "int4-a8": ("W4A8", {"group_size": 32}),
    "int8": ("W8A16", {"strategy": "group", "group_size": 32}),
    "int8-asym": ("W8A16", {"strategy": "group", "group_size": 32, "symmetric": False}),
    "int8-a8": ("W8A8", {}),
    "nvfp4": ("NVFP4", {}),
    "fp8-block": ("FP8_BLOCK", {"block_structure": [32, 32]}),
    "fp8-block-128": ("FP8_BLOCK", {}),
    "fp8": ("FP8_DYNAMIC", {}),
}
WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
"""Sizes for a Miniature. compressed-tensors writes only whole groups, though blocks may be cut."""


def named_scheme(name, *targets):
    preset, changes = FORMATS[name]
    return with_weights(preset, *targets, **changes)


def save_in_format(model, folder, name, **options):
    """Saves the model in one of FORMATS. `weights_only_reference` loads it again."""
    return save_compressed(model, folder, named_scheme(name), **options)


def weights_only_reference(folder):
    """Returns transformers' model with compressed-tensors' dequantized weights, in float32."""
    config = json.loads((folder / "config.json").read_text())
    if len(config.get("quantization_config", {}).get("config_groups", ())) > 1:
        # To dequantize as it loads, transformers would apply one group's scheme to every layer.
        model = loader(config).from_pretrained(folder, dtype=torch.float32)
        model.hf_quantizer.compressor.decompress_model(model)
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
    else:
        model = load_reference(folder)
    for module in model.modules():
        module.quantization_enabled = False
    return model


def save_compressed(model, folder, *schemes, ignore=KEPT_IN_BF16, kv_cache=None, calibrate=None):
    """Saves a quantized copy of the model. `calibrate` may set more of the copy's scales."""
    model = copy.deepcopy(model).bfloat16()
    compressor = compressed(model, *schemes, ignore=ignore, kv_cache=kv_cache, calibrate=calibrate)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def compressed(model, *schemes, ignore, kv_cache=None, calibrate=None):
    """Quantizes and packs a module's linear layers in place, and returns their compressor."""
    groups = {f"group_{n}": each for n, each in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=ignore, kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _observe_weight(module)
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.fill_(448 * 6 / _LARGEST_ACTIVATION)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(_LARGEST_ACTIVATION / 448)
    if calibrate:
        with torch.no_grad():
            calibrate(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def _observe_weight(module):
    """Sets a module's scales from the extremes of its weight, as the min-max observer does."""
    arguments, weight, global_scale = module.quantization_scheme.weights, module.weight.data, None
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(weight.min().float(), weight.max().float())
        module.weight_global_scale.data = global_scale
    if blocks := arguments.block_structure:
        weight = functional.pad(
            weight, (0, -weight.shape[1] % blocks[1], 0, -len(weight) % blocks[0])
        )
        weight = weight.unflatten(1, (-1, blocks[1])).unflatten(0, (-1, blocks[0])).transpose(1, 2)
    groups = weight.reshape(*module.weight_scale.shape, -1)
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, global_scale)
    module.weight_scale.data = scale.to(module.weight_scale.dtype)
    if not arguments.symmetric:
        module.weight_zero_point.data = zero_point
