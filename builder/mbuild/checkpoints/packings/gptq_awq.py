"""GPTQ's and AWQ's integers. Both store a weight transposed, so an output is a column."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mbuild.checkpoints.packings.base import groups_of
from mbuild.checkpoints.packings.grouped import (
    GroupedWeight,
    as_bytes,
    check_group_order,
    unpack_words,
)
from mbuild.checkpoints.quantization.scheme import Scheme
from mbuild.checkpoints.tensors import FLOATS, ModuleTensors, read_columns
from mbuild_runtime.format.tensor_file import StoredTensor

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word in which AWQ stores each of eight outputs."""
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True, kw_only=True)
class _Transposed(GroupedWeight):
    zero_points: StoredTensor
    slabs_per_read = 8  # each stored row takes a read of its own, so those reads should be long

    def read_scales(self, first: int, count: int) -> Tensor:
        return read_columns(self.scales, first, count).T

    def read_zero_points(self, first: int, count: int) -> Tensor:
        words = self._words(self.zero_points, first, count)
        if self.scheme.packing == "gptq":
            # The first version stores each zero point less one. GPTQModel subtracts that from the
            # whole word, so a zero point of 0 borrows from the next, and the carry here repays it.
            words = words + _ONE_IN_EACH_CODE[self.scheme.bits]
        zero_points = unpack_words(words, self.scheme.bits)
        if self.scheme.packing == "awq":
            zero_points = zero_points.view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)
        return zero_points.T[:count]

    def _words(self, stored: StoredTensor, first: int, count: int) -> Tensor:
        """Reads the words that hold these outputs, from a tensor that is packed along them."""
        per_word = 32 // self.scheme.bits
        return read_columns(stored, first // per_word, groups_of(count, per_word))


class GptqWeight(_Transposed):
    def read_codes(self, first: int, count: int) -> Tensor:
        codes = as_bytes(read_columns(self.codes, first, count).T)
        return codes[:, : groups_of(self.inputs * self.scheme.bits, 8)].contiguous()


class AwqWeight(_Transposed):
    def read_codes(self, first: int, count: int) -> Tensor:
        # A stored byte has two outputs of one input, and ours has two inputs of one output.
        data = as_bytes(self._words(self.codes, first, count))
        if self.inputs % 2:
            data = torch.cat([data, torch.zeros_like(data[:1])])
        even, odd = data[0::2], data[1::2]
        low, high = even & 0xF | odd << 4, even >> 4 | odd & 0xF0
        by_nibble = torch.stack([low.T, high.T], 1).reshape(-1, 8, len(low))
        return by_nibble[:, _AWQ_NIBBLES].flatten(0, 1)[:count]


def open_gptq_or_awq(
    stored: ModuleTensors, outputs: int, inputs: int, scheme: Scheme
) -> GroupedWeight:
    per_word, groups = 32 // scheme.bits, groups_of(inputs, scheme.group_size)
    words, awq = groups_of(outputs, per_word), scheme.packing == "awq"
    shape = (inputs, words) if awq else (groups_of(inputs, per_word), outputs)
    codes = stored.take(["qweight"], [shape], ["I32"])
    scales = stored.take(["scales"], [(groups, outputs)], FLOATS)
    zero_points = stored.take(["qzeros"], [(groups, words)], ["I32"])
    check_group_order(stored, "g_idx", scheme, inputs)

    kind: type[_Transposed] = AwqWeight if awq else GptqWeight
    weight = kind.of(scheme, outputs, inputs, codes, scales, zero_points=zero_points)
    # A symmetric checkpoint stores zero points too, and they apply whatever its config says.
    if scheme.asymmetric or (weight.read_zero_points(0, outputs) == 2 ** (scheme.bits - 1)).all():
        return weight
    scheme = replace(scheme, asymmetric=True)
    return kind.of(scheme, outputs, inputs, codes, scales, zero_points=zero_points)
