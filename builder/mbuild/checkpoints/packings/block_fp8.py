"""FP8 with a scale for each block of outputs and inputs. The last blocks may be partial."""

from dataclasses import replace

import torch
from torch import Tensor

from mbuild.checkpoints.packings.base import groups_of
from mbuild.checkpoints.packings.grouped import GroupedWeight, check_group_order
from mbuild.checkpoints.quantization.scheme import Scheme
from mbuild.checkpoints.tensors import FLOATS, SCALAR_SHAPES, ModuleTensors, read_tensor
from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.weight_formats.fp8 import FP8


class BlockFp8Weight(GroupedWeight):
    def read_codes(self, first: int, count: int) -> Tensor:
        return read_tensor(self.codes, first, count)

    def read_scales(self, first: int, count: int) -> Tensor:
        blocks = torch.arange(first, first + count) // self.scheme.block_rows
        start, end = int(blocks[0]), int(blocks[-1]) + 1
        scales = read_tensor(self.scales, start, end - start)
        return scales[blocks - start].to(to_torch(self.scheme.scale_dtype))


def open_block_fp8(
    stored: ModuleTensors, outputs: int, inputs: int, scheme: Scheme
) -> BlockFp8Weight:
    rows, columns = groups_of(outputs, scheme.block_rows), groups_of(inputs, scheme.group_size)
    shapes = [(rows, columns), (rows, 1, columns, 1)]  # the second is ModelOpt's
    shapes += SCALAR_SHAPES if rows == columns == 1 else []
    codes = stored.take(["weight"], [(outputs, inputs)], ["F8_E4M3"])
    scales = stored.take(FP8.tensors["scale"].checkpoint_names, shapes, FLOATS)
    check_group_order(stored, "weight_g_idx", scheme, inputs)
    weight = BlockFp8Weight.of(scheme, outputs, inputs, codes, replace(scales, shape=shapes[0]))
    # Some configs leave the type of the scales open. F32 holds any of them exactly, so an engine
    # that was built from such a config alone still fits.
    if scheme.scale_dtype == "F32":
        return replace(weight, scheme=scheme, format=scheme.format)
    return weight
