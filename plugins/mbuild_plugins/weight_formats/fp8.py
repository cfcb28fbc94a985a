"""FP8 (e4m3) weights with a scale for each output.

Where a GPU also quantizes the activations, `fp8` takes a scale from each token, and `fp8_static`
takes one from the checkpoint.
"""

from typing import TYPE_CHECKING

from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.panels import PAIRS
from mbuild_plugins.weight_formats.base import WeightFormat, WeightTensor

if TYPE_CHECKING:
    from torch import Tensor

FP8_MAX = 448.0
MIN_SCALE = 1e-12

_CODES = WeightTensor(
    dtype="F8_E4M3", axes=("outputs", "inputs"), checkpoint_names=("weight",), layout=PAIRS
)
# Codes are multiplied by this scale, even where a checkpoint calls it an inverse.
_SCALE = WeightTensor(
    dtype="F32",
    axes=("outputs",),
    checkpoint_names=("weight_scale", "weight_scale_inv", "qscale_weight"),
)
_INPUT_SCALE = WeightTensor(
    dtype="F32",
    axes=("projections",),
    checkpoint_names=("activation_scale", "input_scale", "qscale_act"),
)


def to_fp8(x: "Tensor") -> "Tensor":
    return x.clamp(-FP8_MAX, FP8_MAX).to(to_torch("F8_E4M3"))


def _quantize(rows: "Tensor") -> dict[str, "Tensor"]:
    scale = (rows.abs().amax(1).float() / FP8_MAX).clamp(min=MIN_SCALE)
    return {"weight": to_fp8(rows / scale[:, None]), "scale": scale}


def _dequantize(weight: "Tensor", scale: "Tensor", input_scale: object = None) -> "Tensor":
    return weight.float() * scale[:, None]


FP8 = WeightFormat(
    name="fp8",
    op_name="Fp8Gemm",
    tensors={"weight": _CODES, "scale": _SCALE},
    dequantize=_dequantize,
    quantize=_quantize,
)
FP8_STATIC = WeightFormat(
    name="fp8_static",
    op_name="Fp8StaticGemm",
    tensors={"weight": _CODES, "scale": _SCALE, "input_scale": _INPUT_SCALE},
    dequantize=_dequantize,
)
