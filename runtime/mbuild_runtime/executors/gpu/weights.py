"""Copies the weights file to the GPU, where its panels are rearranged for the GEMMs."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Arena, Array, Launch, ceil_div
from mbuild_plugins.panels import PAIRS, WIDTH, Layout, packed_shape
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.format.program import Program
from mbuild_runtime.format.tensor_file import TensorType

SHARD = ".shard"
"""The suffix of the name of a rank's share of a tensor that the weights file holds whole."""
_STAGING_BYTES = 64 * 2**20


def device_bytes(kind: TensorType, layout: Layout | None) -> int:
    """Returns a weight's size in the layouts of kernels/unpack.py, where some are padded."""
    if layout is None or layout == PAIRS:
        return kind.nbytes
    words = ceil_div(_panel_bytes(kind, layout), 4 * WIDTH)
    return ceil_div(kind.shape[0], WIDTH) * WIDTH * 4 * words


def _panel_bytes(kind: TensorType, layout: Layout) -> int:
    return math.prod(packed_shape(WIDTH, kind.shape[1], layout)) * DTYPES[kind.dtype].bytes


def place_weights(program: Program, arena: Arena) -> dict[str, Array]:
    layouts, arrays = program.weights_in_panels(), {}
    for name, kind in program.weights.items():
        address = arena.take("U8", device_bytes(kind, layouts.get(name))).address
        arrays[name] = Array(address, kind.dtype, kind.shape)
    return arrays


def unpacker_name(kind: TensorType, layout: Layout) -> str:
    return f"unpack {kind.dtype} {kind.shape[1]} {layout.run} {layout.column_multiple}"


def upload_weights(
    device: Device,
    helpers: Mapping[str, Launch],
    program: Program,
    stored: Mapping[str, NDArray[np.uint8]],
    rank: int,
) -> dict[str, Array]:
    place_weights(program, measure := Arena())
    arrays = place_weights(program, Arena(device.allocate(measure.used, "the weights")))
    layouts = program.weights_in_panels()
    with device.temporarily():
        staging = device.allocate(_STAGING_BYTES, "loading the weights")
        for name, kind in program.weights.items():
            data, layout = stored[name.removesuffix(SHARD)], layouts.get(name)
            if name.endswith(SHARD):  # the last rank's share may be short
                panel_count = kind.shape[0] // WIDTH
                size = panel_count * _panel_bytes(kind, layout) if layout else kind.nbytes
                data = data.reshape(-1)[rank * size :][:size]
            if layout:
                unpacker = helpers[unpacker_name(kind, layout)]
                upload_panels(device, unpacker, staging, data, kind, layout, arrays[name].address)
            elif data.size:
                device.upload(arrays[name].address, data)
    return arrays


def upload_panels(
    device: Device,
    unpacker: Launch,
    staging: int,
    data: NDArray[np.uint8],
    kind: TensorType,
    layout: Layout,
    address: int,
) -> None:
    """Unpacks stored panels to `address`. `staging` must hold them all, or else 64 MiB."""
    panels = data.reshape(-1, _panel_bytes(kind, layout))
    unpacked_bytes = device_bytes(TensorType(kind.dtype, (WIDTH, kind.shape[1])), layout)
    per_copy = _STAGING_BYTES // panels.shape[1]
    for first in range(0, len(panels), per_copy):
        device.upload(staging, part := panels[first : first + per_copy])
        values = {"panels": staging, "out": address + first * unpacked_bytes}
        values |= {"panel_count": len(part), "outputs": kind.shape[0] - first * WIDTH}
        device.launch(unpacker, values)
