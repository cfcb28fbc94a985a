"""Weights with a scale for each group of inputs: int4, int8, NVFP4 and FP8 in blocks.

    weight[n, k] = (value(code[n, k]) - zero_point[n, g]) * scale[n, g] * output_scale[n]

Here g is k // group_size, so the last group may be short. A group size of 0 is the whole row.
"""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from mbuild_plugins import panels
from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.weight_formats.base import Axis, WeightFormat, WeightTensor

if TYPE_CHECKING:
    from torch import Tensor

GROUP_SIZES = (16, 32, 64, 128, 256, 0)
FLOAT_SCALES = ("F16", "BF16", "F32")


@dataclass(frozen=True)
class Codes:
    """One way to store a weight before its scales."""

    op_name: str
    dtype: str
    layout: panels.Layout
    per_element: int = 1
    """Two codes may share a byte. The even input is then in the low nibble."""
    middle: int = 0
    """The zero point of a symmetric format. Integer codes are unsigned."""
    zero_point_steps: int = 1
    """A stored zero point is divided by this."""


CODES = {
    "int4": Codes("Int4Gemm", "U8", panels.NIBBLE_CODES, 2, middle=8, zero_point_steps=8),
    "int8": Codes("Int8Gemm", "U8", panels.BYTE_CODES, middle=128),
    "e2m1": Codes("Nvfp4Gemm", "U8", panels.NIBBLE_CODES, 2),
    "fp8": Codes("BlockFp8Gemm", "F8_E4M3", panels.PAIRS),
}


@dataclass(frozen=True, kw_only=True)
class GroupedFormat(WeightFormat):
    codes: str
    """A key of `CODES`."""
    group_size: int
    scale_dtype: str
    asymmetric: bool


def grouped_format(
    codes: str, group_size: int, scale_dtype: str, asymmetric: bool = False
) -> GroupedFormat:
    """Returns one of `GROUPED_FORMATS`, and raises KeyError if the kernels lack it."""
    return GROUPED_FORMATS[codes, group_size, scale_dtype, asymmetric]


def _code_values(weight: "Tensor", codes: str) -> "Tensor":
    import torch  # imported on demand, because the runtime must start without it

    if CODES[codes].per_element == 1:
        return weight.float()
    high = (weight.float() / 16).floor()  # ONNX Runtime has few ops for bytes
    nibbles = torch.stack([weight.float() - 16 * high, high], -1).flatten(-2)
    if codes == "int4":
        return nibbles
    magnitude = torch.where(nibbles < 8, nibbles, nibbles - 8)
    value = torch.maximum(torch.maximum(magnitude / 2, magnitude - 2), 2 * magnitude - 8)
    return torch.where(nibbles < 8, value, -value)


def _dequantize(
    weight: "Tensor",
    scale: "Tensor",
    output_scale: "Tensor",
    zero_point: "Tensor | None" = None,
    *,
    codes: str,
    group_size: int,
    scale_type: int = 0,
) -> "Tensor":
    values, kind = _code_values(weight, codes), CODES[codes]

    def for_each_input(groups: "Tensor") -> "Tensor":
        if not group_size:
            return groups
        repeated = groups.unsqueeze(-1).expand(*groups.shape, group_size)
        return repeated.flatten(-2)[..., : values.shape[-1]]

    if zero_point is not None:
        values = values - for_each_input(zero_point.float() / kind.zero_point_steps)
    elif kind.middle:
        values = values - kind.middle
    return values * for_each_input(scale.float()) * output_scale.unsqueeze(-1)


def _declare(codes: str, group_size: int, scale_dtype: str, asymmetric: bool) -> GroupedFormat:
    kind = CODES[codes]
    axes: tuple[Axis, ...] = ("outputs", "inputs" if group_size else "all_inputs")
    per_group = partial(WeightTensor, axes=axes, layout=panels.SCALES, group_size=group_size or 1)
    tensors = {
        "weight": WeightTensor(
            dtype=kind.dtype,
            axes=("outputs", "inputs"),
            layout=kind.layout,
            group_size=kind.per_element,
        ),
        "scale": per_group(dtype=scale_dtype),
        "output_scale": WeightTensor(dtype="F32", axes=("outputs",)),
    }
    if asymmetric:
        tensors["zero_point"] = per_group(dtype="U8")
    groups = f"g{group_size}" if group_size else "channel"
    name = f"{codes}_{groups}_{scale_dtype.removeprefix('F8_').lower()}"
    return GroupedFormat(
        name="nvfp4" if codes == "e2m1" else f"{name}_asym" if asymmetric else name,
        op_name=f"Asymmetric{kind.op_name}" if asymmetric else kind.op_name,
        tensors=tensors,
        attributes={"group_size": group_size, "scale_type": DTYPES[scale_dtype].onnx},
        dequantize=partial(_dequantize, codes=codes, group_size=group_size),
        codes=codes,
        group_size=group_size,
        scale_dtype=scale_dtype,
        asymmetric=asymmetric,
    )


GROUPED_FORMATS = {
    key: _declare(*key)
    for key in (
        *itertools.product(("int4", "int8"), GROUP_SIZES, FLOAT_SCALES, (False, True)),
        ("int4", 32, "U8", True),  # these two are what `--quantize` makes
        ("int8", 32, "U8", False),
        ("e2m1", 16, "F8_E4M3", False),
        *itertools.product(["fp8"], filter(None, GROUP_SIZES), FLOAT_SCALES, [False]),
    )
}
NVFP4 = grouped_format("e2m1", 16, "F8_E4M3")
