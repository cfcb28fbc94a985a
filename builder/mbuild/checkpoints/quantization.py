"""Reads the three ways in which a config declares FP8: Mistral's, transformers' and vLLM's."""

import re
from dataclasses import dataclass

from mbuild.checkpoints.fields import Fields


@dataclass(frozen=True)
class Quantization:
    """What a config says about its weights."""

    format_name: str
    excluded: tuple[re.Pattern[str], ...] = ()
    weight_only: bool = False

    def format_of(self, module: str) -> str:
        """Returns the weight format that the config gives a module such as `layers.0.mlp.up_proj`.

        Exclusion lists are often stale, so the stored tensors overrule this where there are any.
        """
        prefixes = ("", "model.", "language_model.model.", "model.language_model.")
        excluded = any(rule.match(prefix + module) for rule in self.excluded for prefix in prefixes)
        return "bf16" if excluded else self.format_name


def read_quantization(config: Fields) -> Quantization | None:
    if block := config.block("quantization"):
        block.choice("qformat_weight", "fp8_e4m3")
        static = block.choice("qscheme_act", "NO_SCALES", "TENSOR") == "TENSOR"
        block.finish()
        return Quantization(_fp8_format(static))
    if block := config.block("quantization_config"):
        if "quant_method" not in block:
            block.fail("quant_method", "is missing")
        method = block.choice("quant_method", "fp8", "compressed-tensors")
        return _transformers_fp8(block) if method == "fp8" else _compressed_tensors(block)
    return None


def _transformers_fp8(block: Fields) -> Quantization:
    static = block.choice("activation_scheme", "dynamic", "static") == "static"
    block.choice("weight_block_size", None)
    block.choice("fmt", "e4m3")
    block.choice("scale_fmt", "float")
    block.ignore("dequantize")
    excluded = (*_patterns(block, "modules_to_not_convert"), *_patterns(block, "ignored_layers"))
    block.finish()
    return Quantization(_fp8_format(static), excluded)


def _compressed_tensors(block: Fields) -> Quantization:
    block.choice("format", "float-quantized", "naive-quantized")
    block.ignore("global_compression_ratio", "quantization_status", "version")
    groups = block.block("config_groups")
    if groups is None or len(groups.keys()) != 1 or not (group := groups.block(groups.keys()[0])):
        block.fail("config_groups", "must hold exactly one group")
    group.choice("targets", ["Linear"])
    group.choice("format", "float-quantized", "naive-quantized")
    if (weights := group.block("weights")) is None:
        group.fail("weights", "is missing")
    _is_static(weights, "channel", "tensor")
    activations = group.block("input_activations")
    static = activations is not None and _is_static(activations, "token", "tensor")
    group.finish()
    excluded = _patterns(block, "ignore")
    block.finish()
    return Quantization(_fp8_format(static), excluded, weight_only=activations is None)


def _is_static(scheme: Fields, *strategies: str) -> bool:
    scheme.choice("num_bits", 8)
    scheme.choice("type", "float")
    scheme.choice("symmetric", True)
    scheme.choice("strategy", *strategies)
    scheme.ignore("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
    dynamic = scheme.flag("dynamic")
    scheme.finish()
    return not dynamic


def _patterns(block: Fields, key: str) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(
            re.compile(
                entry[3:] if entry.startswith("re:") else rf"(.*\.)?{re.escape(entry)}(\.|$)"
            )
            for entry in map(str, block.items(key))
        )
    except re.error as error:
        block.fail(key, f"holds a bad pattern: {error}")


def _fp8_format(static: bool) -> str:
    return "fp8_static" if static else "fp8"
