"""compressed-tensors' integers: packed along the inputs into int32, or one to a signed byte."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mbuild.checkpoints.packings.base import groups_of
from mbuild.checkpoints.packings.grouped import (
    GroupedWeight,
    as_bytes,
    check_group_order,
    pack_nibbles,
    unpack_words,
)
from mbuild.checkpoints.quantization.scheme import Scheme
from mbuild.checkpoints.tensors import (
    FLOATS,
    SCALAR_SHAPES,
    ModuleTensors,
    describe,
    read_tensor,
)
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor


@dataclass(frozen=True, kw_only=True)
class CompressedIntegers(GroupedWeight):
    zero_points: StoredTensor | None

    def read_codes(self, first: int, count: int) -> Tensor:
        codes, bits = read_tensor(self.codes, first, count), self.scheme.bits
        if self.codes.dtype == "I32":  # these are unsigned already, and in the engine's order
            return as_bytes(codes)[:, : groups_of(self.inputs * bits, 8)].contiguous()
        unsigned = self._unsigned(self.codes, codes)
        return pack_nibbles(unsigned) if bits == 4 else unsigned

    def read_scales(self, first: int, count: int) -> Tensor:
        return _rows_of(self.scales, first, count)

    def read_zero_points(self, first: int, count: int) -> Tensor:
        assert self.zero_points
        if self.zero_points.dtype == "I8":
            return self._unsigned(self.zero_points, _rows_of(self.zero_points, first, count))
        per_word = 32 // self.scheme.bits  # zero points are packed along the outputs
        words = read_tensor(self.zero_points, first // per_word, groups_of(count, per_word))
        return unpack_words(words.T, self.scheme.bits).T[:count]

    def _unsigned(self, stored: StoredTensor, signed: Tensor) -> Tensor:
        bits = self.scheme.bits
        unsigned: Tensor = signed.view(torch.uint8) + 2 ** (bits - 1)
        if int(unsigned.max()) >= 2**bits:
            raise MbuildError(f"{describe(stored)} holds values that do not fit in {bits} bits")
        return unsigned


def open_compressed_integers(
    stored: ModuleTensors, outputs: int, inputs: int, scheme: Scheme
) -> CompressedIntegers:
    per_word, groups = 32 // scheme.bits, groups_of(inputs, scheme.group_size)
    if stored.find("weight_packed"):
        codes = stored.take(["weight_packed"], [(outputs, groups_of(inputs, per_word))], ["I32"])
    else:
        codes = stored.take(["weight"], [(outputs, inputs)], ["I8"])
    shapes = [(outputs, groups), *([] if scheme.group_size else [(outputs,), *SCALAR_SHAPES])]
    scales, zero_points = stored.take(["weight_scale"], shapes, FLOATS), None
    if scheme.asymmetric:
        if (found := stored.find("weight_zero_point")) and found.dtype == "I32":
            shapes = [(groups_of(outputs, per_word), groups)]
        zero_points = stored.take(["weight_zero_point"], shapes, ["I32", "I8"])
    if stored.find("weight_shape"):
        tensor = stored.take(["weight_shape"], [(2,)], ["I64", "I32"])
        if (shape := read_tensor(tensor).tolist()) != [outputs, inputs]:
            raise MbuildError(
                f"{describe(tensor)} is {shape}, where {stored.config_file} calls for "
                f"{[outputs, inputs]}"
            )
    check_group_order(stored, "weight_g_idx", scheme, inputs)
    return CompressedIntegers.of(scheme, outputs, inputs, codes, scales, zero_points=zero_points)


def _rows_of(stored: StoredTensor, first: int, count: int) -> Tensor:
    if stored.shape in SCALAR_SHAPES:
        return read_tensor(stored).flatten().repeat(count, 1)
    return read_tensor(stored, first, count).view(count, -1)
