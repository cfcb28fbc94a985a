"""A linear layer in any weight format."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbuild.models.single_node import as_single_node
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.fp8 import FP8_MAX, MIN_SCALE, to_fp8


class Linear(nn.Module):
    """One or more projections of the same input, stacked. `outputs` has the size of each."""

    weight: Tensor

    def __init__(
        self, inputs: int, outputs: list[int], format_name: str = "bf16", bias: bool = False
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.format_name = inputs, outputs, format_name
        for name, tensor in self.format.tensors.items():
            empty = torch.empty(tensor.shape(outputs, inputs), dtype=to_torch(tensor.dtype))
            self.register_buffer(name, empty)
        self.bias = nn.Buffer(torch.empty(sum(outputs))) if bias else None

    @property
    def format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.format_name]

    def forward(self, x: Tensor) -> Tensor:
        tensors = [getattr(self, name) for name in self.format.tensors]
        if in_standard_ops := _IN_STANDARD_OPS.get(self.format_name):
            y = in_standard_ops(x, *tensors)
        else:
            y = as_single_node(
                self.format.gemm, [x, *tensors], width=sum(self.outputs), **self.format.attributes
            )
        return y if self.bias is None else y + self.bias


def _bf16(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight.float())


def _w8a8(x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return functional.linear(to_fp8(x / x_scale).float() * x_scale, weight.float()) * scale


def _fp8(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    x_scale = (x.abs().amax(-1, keepdim=True) / FP8_MAX).clamp(min=MIN_SCALE)
    return _w8a8(x, x_scale, weight, scale)


def _fp8_static(x: Tensor, weight: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
    # The stacked projections share one quantized input, so the largest of their scales applies.
    return _w8a8(x, input_scale.amax(0), weight, scale)


# graph/patterns.py matches what these export. Any other format exports as a single node.
_IN_STANDARD_OPS: dict[str, Callable[..., Tensor]] = {
    "bf16": _bf16,
    "fp8": _fp8,
    "fp8_static": _fp8_static,
}
