"""An example of a new weight format: int8 codes, with a scale for each group of four inputs."""

from mbuild_plugins.dtypes import to_torch
from mbuild_plugins.panels import PAIRS
from mbuild_plugins.weight_formats.base import WeightFormat, WeightTensor

GROUP_SIZE = 4


def quantize(rows):
    groups = rows.float().view(len(rows), -1, GROUP_SIZE)
    scale = groups.abs().amax(2).clamp(min=1e-12) / 127
    codes = (groups / scale[:, :, None]).round().to(to_torch("I8"))
    return {"weight": codes.flatten(1), "scale": scale}


def dequantize(weight, scale):
    groups = weight.float().view(len(weight), -1, GROUP_SIZE)
    return (groups * scale[:, :, None]).flatten(1)


INT8_GROUPS = WeightFormat(
    name="int8_groups",
    op_name="Int8GroupsGemm",
    tensors={
        "weight": WeightTensor(
            dtype="I8", axes=("outputs", "inputs"), checkpoint_names=("weight",), layout=PAIRS
        ),
        "scale": WeightTensor(
            dtype="F32",
            axes=("outputs", "inputs"),
            checkpoint_names=("weight_scale",),
            group_size=GROUP_SIZE,
        ),
    },
    dequantize=dequantize,
    quantize=quantize,
)
