"""NVFP4. compressed-tensors and ModelOpt differ only in their names and their global scale."""

from dataclasses import dataclass

from torch import Tensor

from mbuild.checkpoints.packings.base import groups_of
from mbuild.checkpoints.packings.grouped import GroupedWeight, check_group_order
from mbuild.checkpoints.quantization.scheme import Scheme
from mbuild.checkpoints.tensors import (
    FLOATS,
    SCALAR_SHAPES,
    ModuleTensors,
    read_positive,
    read_tensor,
)
from mbuild_runtime.format.tensor_file import StoredTensor

_DIVISOR, _FACTOR = "weight_global_scale", "weight_scale_2"


@dataclass(frozen=True, kw_only=True)
class Nvfp4Weight(GroupedWeight):
    global_scale: StoredTensor
    divides: bool
    """compressed-tensors divides by its global scale, and ModelOpt multiplies by its own."""

    def read_codes(self, first: int, count: int) -> Tensor:
        return read_tensor(self.codes, first, count)

    def read_scales(self, first: int, count: int) -> Tensor:
        return read_tensor(self.scales, first, count)

    def output_scale(self) -> Tensor:
        scale = read_positive(self.global_scale)
        return scale.reciprocal() if self.divides else scale


def open_nvfp4(stored: ModuleTensors, outputs: int, inputs: int, scheme: Scheme) -> Nvfp4Weight:
    groups = groups_of(inputs, scheme.group_size)
    check_group_order(stored, "weight_g_idx", scheme, inputs)
    return Nvfp4Weight.of(
        scheme,
        outputs,
        inputs,
        stored.take(["weight_packed", "weight"], [(outputs, groups_of(inputs, 2))], ["U8"]),
        stored.take(["weight_scale"], [(outputs, groups)], ["F8_E4M3"]),
        global_scale=stored.take([_DIVISOR, _FACTOR], SCALAR_SHAPES, FLOATS),
        divides=stored.find(_DIVISOR) is not None,
    )
