"""Reads the settings of NVIDIA's ModelOpt, from config.json or hf_quant_config.json."""

from collections import defaultdict

from mbuild.checkpoints.fields import Fields
from mbuild.checkpoints.quantization.fp8 import DYNAMIC, STATIC
from mbuild.checkpoints.quantization.scheme import (
    EMBEDDING,
    EVERY_MODULE,
    NVFP4,
    Modules,
    Quantization,
    Rule,
    Scheme,
    checked_group_size,
    refuse,
)

_SCHEMES = {
    "FP8": STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": DYNAMIC,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_WEIGHT_ONLY_BLOCKS = "FP8_PB_WO"


def read_modelopt(block: Fields) -> Quantization:
    rules: list[Rule] = [(Modules.listed(block, "ignore", "exclude_modules"), None)]
    if block.get("quant_algo") == "MIXED_PRECISION":
        layers = block.block("quantized_layers") or block.fail("quantized_layers", "is missing")
        names = defaultdict(list)
        for name in layers.keys():  # noqa: SIM118
            layer = layers.block(name) or layers.fail(name, "is empty")
            names[_scheme(layer)].append(name)
            layer.finish()
        rules += [(Modules.named(*each), scheme) for scheme, each in names.items()]
    elif block.states("quant_algo"):  # with none, only the KV cache is quantized
        rules += [(EMBEDDING, None), (EVERY_MODULE, _scheme(block))]

    caches = [block.get("kv_cache_quant_algo"), block.get("kv_cache_scheme")]
    # Its config_groups only restate quant_algo.
    block.ignore("config_groups", "group_size", "producer", "quant_library")
    block.finish()
    return Quantization(
        tuple(rules),
        weight_only=any(scheme and scheme.packing == "block_fp8" for _, scheme in rules),
        fp8_kv_scales=all(map(_is_fp8_cache, filter(None, caches))),
    )


def _scheme(block: Fields) -> Scheme:
    algorithm = str(block.get("quant_algo")).upper()
    if algorithm == _WEIGHT_ONLY_BLOCKS:
        size = checked_group_size(block, "group_size", block.get("group_size", 128))
        return Scheme("block_fp8", "fp8", size, size)
    if algorithm not in _SCHEMES:
        known = ", ".join([*_SCHEMES, _WEIGHT_ONLY_BLOCKS])
        refuse(block, "quant_algo", f"any of ModelOpt's formats but {known}")
    if _SCHEMES[algorithm] is NVFP4:
        block.choice("group_size", NVFP4.group_size)
    return _SCHEMES[algorithm]


def _is_fp8_cache(cache: object) -> bool:
    if isinstance(cache, dict):
        return (cache.get("type"), cache.get("num_bits", 8)) == ("float", 8)
    return str(cache).upper() == "FP8"
