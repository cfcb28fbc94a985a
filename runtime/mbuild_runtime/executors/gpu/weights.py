"""Copies the weights file to the GPU, where matrices are turned from panels into rows."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Arena, Array, Launch, ceil_div
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.folder.program import Program

SHARD = ".shard"
"""Ends the name of a rank's share of a matrix that the weights file holds whole."""
PANEL_ROWS = 16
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
            panel_bytes = PANEL_ROWS * ceil_div(inputs, 4) * 4 * (row_bytes // inputs)
            panels = stored[name.removesuffix(SHARD)].reshape(-1, panel_bytes)
            if name.endswith(SHARD):
                panels = panels[rank * outputs // PANEL_ROWS :][: outputs // PANEL_ROWS]
            step = _SLAB_BYTES // panel_bytes
            for first in range(0, len(panels), step):
                row = first * PANEL_ROWS
                device.upload(slab, part := panels[first : first + step])
                values = {"panels": slab, "panel_count": len(part), "outputs": outputs - row}
                values["out"] = array.address + row * row_bytes
                device.launch(helpers[unpacker_name(array.dtype, inputs)], values)
    return arrays
