"""Weights that are stored as their format declares them: BF16, and FP8 by channel or tensor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from mbuild.checkpoints.packings.base import Rows, StoredWeight
from mbuild.checkpoints.tensors import (
    FLOATS,
    SCALAR_SHAPES,
    ModuleTensors,
    read_positive,
    read_tensor,
)
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.base import WeightFormat, WeightTensor
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.format.tensor_file import StoredTensor


@dataclass(frozen=True, kw_only=True)
class PlainWeight(StoredWeight):
    tensors: dict[str, StoredTensor]
    """The stored tensors, by their names in the format."""

    @classmethod
    def unquantized(cls, weight: StoredTensor) -> "PlainWeight":
        outputs, inputs = (*weight.shape, 0)[:2]
        tensors = {"weight": weight}
        return cls(name=weight.name, format=BF16, outputs=outputs, inputs=inputs, tensors=tensors)

    def read(self, first: int, count: int) -> Rows:
        rows = {}
        for name, stored in self.tensors.items():
            declared = self.format.tensors[name]
            if declared.axes == ("projections",):
                continue
            if declared.axes == ("outputs",):  # one value may stand for every output
                values = read_tensor(stored).flatten().expand(self.outputs)[first : first + count]
            else:
                values = read_tensor(stored, first, count)
            rows[name] = values if self.format is BF16 else values.to(to_torch(declared.dtype))
        return rows

    def constants(self) -> dict[str, Tensor]:
        return {
            name: read_positive(stored)
            for name, stored in self.tensors.items()
            if self.format.tensors[name].axes == ("projections",)
        }


def open_plain(
    stored: ModuleTensors, outputs: int, inputs: int, declared_formats: Collection[str]
) -> PlainWeight:
    """`declared_formats` has the names of the formats that the config gives any module."""
    weight_format = _format_of(stored, declared_formats)
    tensors = {}
    for role, tensor in weight_format.tensors.items():
        shapes = [tensor.shape([outputs], inputs)]
        if tensor.axes == ("outputs",):
            shapes = [*SCALAR_SHAPES, (outputs, 1), (outputs,)]
        elif tensor.axes == ("projections",):
            shapes = SCALAR_SHAPES
        tensors[role] = stored.take(tensor.checkpoint_names, shapes, _stored_dtypes(tensor))
    return PlainWeight(
        name=tensors["weight"].name,
        format=weight_format,
        outputs=outputs,
        inputs=inputs,
        tensors=tensors,
    )


def _format_of(stored: ModuleTensors, declared_formats: Collection[str]) -> WeightFormat:
    """The weight's type selects the candidates. The config, or else the tensors, decide."""
    plain = [each for each in WEIGHT_FORMATS.values() if each.tensors["weight"].checkpoint_names]
    candidates = []
    for weight_format in plain:
        declared = weight_format.tensors["weight"]
        weight = stored.find(*declared.checkpoint_names)
        if weight and weight.dtype in _stored_dtypes(declared):
            candidates.append(weight_format)
    if not candidates:
        dtypes = (dtype for each in plain for dtype in _stored_dtypes(each.tensors["weight"]))
        stored.take(["weight"], [], list(dict.fromkeys(dtypes)))  # raises, and names the cause

    candidates = [each for each in candidates if each.name in declared_formats] or candidates
    complete = [
        each
        for each in candidates
        if all(stored.find(*tensor.checkpoint_names) for tensor in each.tensors.values())
    ]
    return max(complete, key=lambda each: len(each.tensors), default=candidates[0])


def _stored_dtypes(tensor: WeightTensor) -> Sequence[str]:
    """A checkpoint may store a float tensor in any float type. Codes must have their own type."""
    return FLOATS if tensor.dtype in FLOATS else [tensor.dtype]
