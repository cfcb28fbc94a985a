"""The table of weight formats. plugins/csrc/ops/all.h has its counterpart for the CPU kernels."""

from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_plugins.weight_formats.fp8 import FP8, FP8_STATIC
from mbuild_plugins.weight_formats.grouped import GROUPED_FORMATS

WEIGHT_FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (BF16, FP8, FP8_STATIC, *GROUPED_FORMATS.values())
}
