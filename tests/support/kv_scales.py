"""A miniature whose keys and values lie outside FP8's range, with the scales that bring them in."""

import torch

from support.miniature import Miniature
from support.quantizers import FP8_CACHE, save_compressed

# The first layer's keys saturate and its values vanish. The second layer has the opposite.
_KEY_AND_VALUE_GAINS = [(2.0**11, 2.0**-12), (2.0**-12, 2.0**11)]
_LARGEST_UNSCALED = 7.3


def save_with_kv_scales(family, folder, *schemes, strategy="tensor"):
    """Returns the miniature, which computes the same as one with no gains, and its checkpoint."""
    miniature = Miniature(family, num_hidden_layers=2)

    def attentions(model):
        return zip((n.self_attn for n in model.model.layers), _KEY_AND_VALUE_GAINS, strict=True)

    with torch.no_grad():
        for attention, (key, value) in attentions(miniature.model):
            for name, gain in {"q": 1 / key, "k": key, "v": value, "o": 1 / value}.items():
                for weight in getattr(attention, f"{name}_proj").parameters():
                    weight *= gain

    def calibrate(model):
        for attention, (key, value) in attentions(model):
            attention.k_scale.fill_(_LARGEST_UNSCALED * key / 448)
            attention.v_scale.fill_(_LARGEST_UNSCALED * value / 448)
            if hasattr(attention.o_proj, "input_scale"):
                attention.o_proj.input_scale *= value

    cache = FP8_CACHE | {"strategy": strategy}
    save_compressed(miniature.model, folder, *schemes, kv_cache=cache, calibrate=calibrate)
    return miniature, folder


def with_fp8_cache(reference):
    """Has compressed-tensors round keys and values, with the powers of two that an engine uses."""
    for attention in (layer.self_attn for layer in reference.model.layers):
        attention.quantization_enabled = True
        for scale in (attention.k_scale, attention.v_scale):
            scale.data.fill_(scale.max().log2().ceil().exp2().item())
    return reference


def drop_kv_scales(tensors):
    for name in [name for name in tensors if name.endswith((".k_scale", ".v_scale"))]:
        del tensors[name]
