"""A linear layer in any weight format."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from mbuild.models.single_node import as_single_node
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.fp8 import FP8_MAX, MIN_SCALE, to_fp8
from mbuild_runtime.format.spec import projection_formats


@dataclass(frozen=True)
class Gemm:
    """Neighbouring projections of a linear layer that have one format, and so run as one GEMM."""

    format_name: str
    projections: slice
    suffix: str
    """What follows its tensors' names, to tell them from those of the layer's other GEMMs."""

    @property
    def format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.format_name]

    @property
    def tensor_names(self) -> dict[str, str]:
        """Each tensor's name in the layer, by its name in the format."""
        return {role: role + self.suffix for role in self.format.tensors}


@cache
def gemms_of(stacked: str, projections: int) -> tuple[Gemm, ...]:
    """Returns the GEMMs of a linear layer whose format in the spec is `stacked`."""
    gemms, end = [], 0
    for n, (name, equal) in enumerate(itertools.groupby(projection_formats(stacked, projections))):
        span = slice(end, end := end + len(list(equal)))
        gemms.append(Gemm(name, span, f"_{n}" if "+" in stacked else ""))
    return tuple(gemms)


def holds_experts(module: str) -> bool:
    """Returns whether a module, such as `layers.3.experts_down`, stacks every expert's weights."""
    return module.rpartition(".")[2].startswith("experts_")


def _gemm_of(stacked: str, projection: int) -> Gemm:
    gemms = gemms_of(stacked, projection + 1)
    return next(gemm for gemm in gemms if projection < gemm.projections.stop)


def projection_format(stacked: str, projection: int) -> WeightFormat:
    return _gemm_of(stacked, projection).format


def tensor_name(stacked: str, projection: int, role: str) -> str:
    """Returns the name, within the layer, of the tensor that holds a projection's `role`."""
    return role if role == "bias" else role + _gemm_of(stacked, projection).suffix


class Linear(nn.Module):
    """One or more projections of the same input, stacked. `outputs` has the size of each."""

    weight: Tensor

    def __init__(
        self, inputs: int, outputs: list[int], format_name: str = "bf16", bias: bool = False
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.format_name = inputs, outputs, format_name
        for gemm in self.gemms:
            for role, tensor in gemm.format.tensors.items():
                shape = tensor.shape(outputs[gemm.projections], inputs)
                empty = torch.empty(shape, dtype=to_torch(tensor.dtype))
                self.register_buffer(gemm.tensor_names[role], empty)
        self.bias = nn.Buffer(torch.empty(sum(outputs))) if bias else None

    @property
    def gemms(self) -> tuple[Gemm, ...]:
        return gemms_of(self.format_name, len(self.outputs))

    def tensors_of(self, gemm: Gemm) -> list[Tensor]:
        return [getattr(self, name) for name in gemm.tensor_names.values()]

    def forward(self, x: Tensor) -> Tensor:
        [gemm] = self.gemms  # a layer with several is traced in BF16, for graph/retype.py
        if in_standard_ops := IN_STANDARD_OPS.get(self.format_name):
            y = in_standard_ops(x, *self.tensors_of(gemm))
        else:
            inputs, attributes = [x, *self.tensors_of(gemm)], gemm.format.attributes
            y = as_single_node(gemm.format.gemm, inputs, width=sum(self.outputs), **attributes)
        return y if self.bias is None else y + self.bias


class LatentUp(Linear):
    """Projects a latent to each head's plain key and value. It has no GEMM of its own.

    Attention absorbs it, as two BF16 matrices. Each head's block of `key_weight` is transposed.
    """

    def __init__(self, latent: int, heads: int, plain: int, value: int) -> None:
        super().__init__(latent, [heads * (plain + value)])
        self.key_weight = nn.Buffer(torch.empty(heads * latent, plain, dtype=torch.bfloat16))
        self.value_weight = nn.Buffer(torch.empty(heads * value, latent, dtype=torch.bfloat16))

    @property
    def gemms(self) -> tuple[Gemm, ...]:
        return ()

    @staticmethod
    def absorbed(weight: Tensor, heads: int, value: int) -> dict[str, Tensor]:
        """Returns the two matrices by name, given the weight as a checkpoint stores it."""
        by_head = torch.unflatten(weight, 0, (heads, -1))
        keys, values = by_head[:, :-value].transpose(1, 2), by_head[:, -value:]
        return {"key_weight": keys.flatten(0, 1), "value_weight": values.flatten(0, 1)}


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
IN_STANDARD_OPS: dict[str, Callable[..., Tensor]] = {
    "bf16": _bf16,
    "fp8": _fp8,
    "fp8_static": _fp8_static,
}
