"""Unquantized weights. A checkpoint's F16 or F32 weights are rounded to BF16."""

from mbuild_plugins.panels import PAIRS
from mbuild_plugins.weight_formats.base import WeightFormat, WeightTensor

BF16 = WeightFormat(
    name="bf16",
    op_name="Bf16Gemm",
    tensors={
        "weight": WeightTensor(
            dtype="BF16", axes=("outputs", "inputs"), checkpoint_names=("weight",), layout=PAIRS
        )
    },
    dequantize=lambda weight: weight.float(),
)
