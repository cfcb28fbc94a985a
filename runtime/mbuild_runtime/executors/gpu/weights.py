"""Copies the weights file to the GPU, where matrices are turned from panels into rows."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Arena, Array, Launch
from mbuild_plugins.panels import WIDTH, packed_shape
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.format.program import Program

SHARD = ".shard"
"""Ends the name of a rank's share of a matrix that the weights file holds whole."""
_SLAB_BYTES = 64 * 2**20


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
    with device.temporarily():
        slab = device.allocate(_SLAB_BYTES, "loading the weights")
        for name, array in arrays.items():
            if len(array.shape) == 1:
                device.upload(array.address, stored[name])
                continue
            (outputs, inputs), row_bytes = array.shape, array.nbytes // array.shape[0]
            panel_bytes = math.prod(packed_shape(WIDTH, inputs)) * DTYPES[array.dtype].bytes
            panels = stored[name.removesuffix(SHARD)].reshape(-1, panel_bytes)
            if name.endswith(SHARD):
                panels = panels[rank * outputs // WIDTH :][: outputs // WIDTH]
            step = _SLAB_BYTES // panel_bytes
            for first in range(0, len(panels), step):
                row = first * WIDTH
                device.upload(slab, part := panels[first : first + step])
                values = {"panels": slab, "panel_count": len(part), "outputs": outputs - row}
                values["out"] = array.address + row * row_bytes
                device.launch(helpers[unpacker_name(array.dtype, inputs)], values)
    return arrays
