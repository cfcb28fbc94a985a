"""Cuts images into the patches that the vision encoder takes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.utils.arrays import Floats


@dataclass(frozen=True)
class Patches:
    """The patches of one or more images, concatenated. The builder's trace.py defines the layout.

    Their total must not exceed the number of patches in the largest possible image.
    """

    pixels: Floats
    coordinates: Floats
    offsets: list[int]
    """The index of each image's first patch, and then the total."""


def cut_into_patches(image: Floats, vision: VisionSpec) -> Patches:
    """Cuts up a [3, height, width] image. Cells, and the patches in a cell, are in row order."""
    size, merge = vision.patch_size, vision.merge_size
    rows, columns = (side // (size * merge) for side in image.shape[1:])
    blocks = image.reshape(3, rows, merge, size, columns, merge, size)
    pixels = blocks.transpose(1, 4, 2, 5, 0, 3, 6)
    grid = np.indices((rows * merge, columns * merge), np.float32)
    coordinates = grid.reshape(2, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0)
    count = rows * columns * vision.cell_patches
    return Patches(pixels.reshape(count, -1), coordinates.reshape(count, 2), [0, count])


def pack(images: Sequence[Patches]) -> Patches:
    return Patches(
        np.ascontiguousarray(np.concatenate([image.pixels for image in images])),
        np.ascontiguousarray(np.concatenate([image.coordinates for image in images])),
        [0, *itertools.accumulate(len(image.pixels) for image in images)],
    )
