"""Chooses each weight's format from the spec alone, so that a build with no weights agrees."""

from mbuild.models.declared import declared_modules
from mbuild.models.linear import Linear
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_plugins.weight_formats.grouped import grouped_format
from mbuild_runtime.format.spec import DecoderSpec, projection_formats, stacked_format

INT4 = grouped_format("int4", 32, "U8", asymmetric=True)
INT8 = grouped_format("int8", 32, "U8")


def quantized_spec(spec: DecoderSpec, quantize: str) -> DecoderSpec:
    """Returns the decoder as `--quantize` makes it. A weight that it would not narrow is kept."""
    modules = declared_modules(spec)

    def choose(module: str) -> str:
        linear = modules[module]
        assert isinstance(linear, Linear)
        stored = projection_formats(spec.format_of(module), len(linear.outputs))
        target = _target(quantize, module)
        narrowest = (min(WEIGHT_FORMATS[name], target, key=_code_bits) for name in stored)
        return stacked_format([each.name for each in narrowest])

    return spec.with_formats(choose)


def _target(quantize: str, module: str) -> WeightFormat:
    in_a_layer = module.startswith("layers.")
    if quantize not in ("int4", "int8"):
        return WEIGHT_FORMATS[quantize] if in_a_layer else BF16
    return INT4 if quantize == "int4" and in_a_layer else INT8


def _code_bits(weight_format: WeightFormat) -> int:
    codes = weight_format.tensors["weight"]
    return 16 if weight_format is BF16 else 8 // codes.group_size
