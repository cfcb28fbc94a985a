"""Copies the weights file to the GPU, where matrices are turned from panels into rows."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Arena, Array, Setup, ceil_div
from mbuild_plugins.gpu.launchers.gemm import unpack_panels
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.folder.program import Program

_PANEL_ROWS = 16
_SLAB_BYTES = 64 * 2**20


def place_weights(program: Program, arena: Arena) -> dict[str, Array]:
    return {name: arena.take(kind.dtype, *kind.shape) for name, kind in program.weights.items()}


def upload_weights(
    device: Device, setup: Setup, program: Program, stored: Mapping[str, NDArray[np.uint8]]
) -> dict[str, Array]:
    place_weights(program, measure := Arena())
    arrays = place_weights(program, Arena(device.allocate(measure.used, "the weights")))
    slab = device.allocate(_SLAB_BYTES, "loading the weights")
    for name, array in arrays.items():
        if len(array.shape) == 1:
            device.upload(array.address, stored[name])
            continue
        outputs, inputs = array.shape
        panels = stored[name].reshape(ceil_div(outputs, _PANEL_ROWS), -1)
        step = _SLAB_BYTES // panels.shape[1]
        for first in range(0, len(panels), step):
            row = first * _PANEL_ROWS
            address = array.address + row * (array.nbytes // outputs)
            rows = Array(address, array.dtype, (min(step * _PANEL_ROWS, outputs - row), inputs))
            device.upload(slab, panels[first : first + step])
            device.launch(unpack_panels(setup, slab, rows))
    device.wait()
    return arrays
