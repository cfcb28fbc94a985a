"""Copies the weights file to the GPU, where matrices are turned from panels into rows."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Arena, Array, Launch, ceil_div
from mbuild_plugins.panels import WIDTH, packed_shape
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.format.program import Program

SHARD = ".shard"
"""The suffix of the name of a rank's share of a matrix that the weights file holds whole."""
_STAGING_BYTES = 64 * 2**20


def place_weights(program: Program, arena: Arena) -> dict[str, Array]:
    return {name: arena.take(kind.dtype, *kind.shape) for name, kind in program.weights.items()}


def unpacker_name(dtype: str, inputs: int) -> str:
    return f"unpack_panels {dtype} {inputs}"


def upload_weights(
    device: Device,
    helpers: Mapping[str, Launch],
    program: Program,
    stored: Mapping[str, NDArray[np.uint8]],
    rank: int,
) -> dict[str, Array]:
    place_weights(program, measure := Arena())
    arrays = place_weights(program, Arena(device.allocate(measure.used, "the weights")))
    in_panels = set(program.weights_in_panels())
    with device.temporarily():
        staging = device.allocate(_STAGING_BYTES, "loading the weights")
        for name, array in arrays.items():
            if name in in_panels:
                first_row = rank * array.shape[0] if name.endswith(SHARD) else 0
                data = stored[name.removesuffix(SHARD)]
                _upload_panels(device, helpers, staging, data, first_row, array)
            else:
                device.upload(array.address, stored[name])
    return arrays


def _upload_panels(
    device: Device,
    helpers: Mapping[str, Launch],
    staging: int,
    data: NDArray[np.uint8],
    first_row: int,
    matrix: Array,
) -> None:
    """Fills `matrix` with the stored one's rows from `first_row` on, as far as there are any."""
    outputs, inputs = matrix.shape
    panel_bytes = math.prod(packed_shape(WIDTH, inputs)) * DTYPES[matrix.dtype].bytes
    panels = data.reshape(-1, panel_bytes)[first_row // WIDTH :][: ceil_div(outputs, WIDTH)]
    per_copy = _STAGING_BYTES // panel_bytes
    for first in range(0, len(panels), per_copy):
        part, row = panels[first : first + per_copy], first * WIDTH
        device.upload(staging, part)
        values = {"panels": staging, "panel_count": len(part), "outputs": outputs - row}
        values["out"] = matrix.address + row * (matrix.nbytes // outputs)
        device.launch(helpers[unpacker_name(matrix.dtype, inputs)], values)
