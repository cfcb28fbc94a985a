"""Quantizes miniatures with compressed-tensors itself, as llm-compressor does."""

import copy

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
KEPT_IN_BF16 = ["re:.*lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"]
_LARGEST_ACTIVATION = 24


def scheme(preset, *targets, **changes):
    return preset_name_to_scheme(preset, list(targets or ["Linear"])).model_copy(update=changes)


def save_compressed(model, folder, *schemes, ignore=KEPT_IN_BF16, kv_cache=None, calibrate=None):
    """Saves a quantized copy of the model. `calibrate` may set more of the copy's scales."""
    model = copy.deepcopy(model).bfloat16()
    groups = {f"group_{n}": each for n, each in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=ignore, kv_cache_scheme=kv_cache)
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            arguments = module.quantization_scheme.weights
            rows = module.weight.data.reshape(len(module.weight_scale), -1)
            scale, _ = calculate_qparams(rows.amin(1), rows.amax(1), arguments)
            module.weight_scale.data = scale.view_as(module.weight_scale)
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(_LARGEST_ACTIVATION / 448)
    if calibrate:
        with torch.no_grad():
            calibrate(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder
