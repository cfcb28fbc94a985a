"""Reads the keys of latent attention, in either layout."""

import warnings
from dataclasses import replace

from mbuild.checkpoints.fields import Fields
from mbuild_runtime import _core
from mbuild_runtime.format.spec import DecoderSpec, LatentSpec

MISTRAL4_SIZES = {
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
"""The keys of both layouts, with transformers' defaults."""
_TRANSFORMERS_EPSILON = 1e-6


def with_native_latent(spec: DecoderSpec, fields: Fields) -> DecoderSpec:
    if not (stated := [key for key in MISTRAL4_SIZES if fields.get(key) is not None]):
        return spec
    if missing := [key for key in MISTRAL4_SIZES if key not in stated]:
        fields.fail(stated[0], f"calls for latent attention, which also needs {missing[0]}")
    # As in vLLM, YaRN's gain goes into the softmax, and so reaches a head's plain channels too.
    gain = spec.yarn.amplitude**2 if spec.yarn else 1.0
    spec = replace(spec, yarn=spec.yarn and replace(spec.yarn, amplitude=1.0))
    return _with_latent(spec, fields, gain, spec.norm_epsilon, interleaved=True)


def with_hf_latent(spec: DecoderSpec, text: Fields, softmax_gain: float) -> DecoderSpec:
    if "q_lora_rank" in text and not text.states("q_lora_rank"):
        text.fail("q_lora_rank", "is null, and mbuild implements only queries of low rank")
    text.ignore("qk_head_dim")
    if softmax_gain != 1:
        warnings.warn(
            f"{text.path.name}'s mscale_all_dim makes attention's softmax scale {softmax_gain:.3f} "
            "times as large, as in transformers from 5.15 on. Mistral's params.json and older "
            "versions of transformers leave that factor out. To leave it out, compile the native "
            "layout, or set mscale_all_dim to 0 and attention_factor to 1",
            stacklevel=1,
        )
    interleaved = text.flag("rope_interleave", "rope_interleave" not in text)
    return _with_latent(spec, text, softmax_gain, _TRANSFORMERS_EPSILON, interleaved=interleaved)


def hf_rotary_share(text: Fields) -> float:
    """Returns the share of a head's channels that RoPE turns."""
    plain, rotary = _size(text, "qk_nope_head_dim"), _size(text, "qk_rope_head_dim")
    return rotary / (plain + rotary)


def _size(fields: Fields, key: str) -> int:
    return fields.count(key, MISTRAL4_SIZES[key])


def _with_latent(
    spec: DecoderSpec, fields: Fields, gain: float, epsilon: float, *, interleaved: bool
) -> DecoderSpec:
    head_dim = _size(fields, "qk_nope_head_dim") + _size(fields, "qk_rope_head_dim")
    latent = LatentSpec(
        query_rank=_size(fields, "q_lora_rank"),
        size=_size(fields, "kv_lora_rank"),
        rotary_dim=_size(fields, "qk_rope_head_dim"),
        value_dim=_size(fields, "v_head_dim"),
        softmax_scale=gain * head_dim**-0.5,
        norm_epsilon=epsilon,
        interleaved=interleaved,
    )
    for key, multiple in {"kv_lora_rank": 16, "v_head_dim": 16, "qk_rope_head_dim": 2}.items():
        if (size := _size(fields, key)) % multiple:
            fields.fail(key, f"is {size}, and the kernels take multiples of {multiple}")
    if latent.size + latent.rotary_dim > _core.MAX_KEY_DIM:
        fields.fail(
            "kv_lora_rank", f"and qk_rope_head_dim may add up to at most {_core.MAX_KEY_DIM}"
        )
    if any(layer.window for layer in spec.layers):
        fields.fail("sliding_window", "is set, and latent attention is implemented with no window")
    layers = tuple(layer.with_latent_attention() for layer in spec.layers)
    return replace(spec, latent=latent, kv_heads=1, head_dim=head_dim, layers=layers)
