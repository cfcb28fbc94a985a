"""Runs the image encoder on a GPU, in slices between steps, and so with no CUDA graph."""

import itertools
from collections.abc import Callable, Generator, Iterator

import numpy as np

from mbuild_plugins.gpu.launch import Array
from mbuild_plugins.schemas import IMAGE_ATTENTION
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.forward import Forward
from mbuild_runtime.executors.interface import MAX_PACKED_IMAGES, Tap
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.patches import Patches
from mbuild_runtime.utils.arrays import Floats

# The bucket sizes, in cells. From 64 on, padding adds at most a quarter.
_BUCKET_CELLS = (16, 32, *(size << shift for shift in range(4, 24) for size in (4, 5, 6, 7)))


class ImageLayout:
    """The encoder's buckets, whose `rows` count patches and whose `sequences` count cells.

    The image offsets are padded with empty images.
    """

    def __init__(self, address: int, vision: VisionSpec) -> None:
        self.offsets = Array(address, "I32", (MAX_PACKED_IMAGES + 1,))
        sizes = [*(cells for cells in _BUCKET_CELLS if cells < vision.max_cells), vision.max_cells]
        self._buckets = [Bucket(cells * vision.cell_patches, cells) for cells in sizes]
        self.largest = self._buckets[-1]

    def bucket(self, cells: int) -> Bucket:
        return next(bucket for bucket in self._buckets if bucket.sequences >= cells)

    def buckets(self) -> Iterator[Bucket]:
        return iter(self._buckets)

    def counts(self, bucket: Bucket) -> dict[str, int]:
        return {"images": MAX_PACKED_IMAGES}

    def arrays(self, bucket: Bucket) -> dict[str, Array]:
        return {"image_offsets": self.offsets}


class GpuEncoder:
    def __init__(
        self,
        device: Device,
        vision: VisionSpec,
        open_forward: Callable[[Layout], tuple[Program, Forward]],
    ) -> None:
        self._device, self._vision = device, vision
        self._layout = ImageLayout(
            device.allocate(4 * (MAX_PACKED_IMAGES + 1), "image offsets"), vision
        )
        self._program, self._model = open_forward(self._layout)

    def encode(self, patches: Patches, tap: Tap | None = None) -> Generator[int, None, Floats]:
        if isinstance(self._model, DirectForward):
            cells = patches.offsets[-1] // self._vision.cell_patches
            return (yield from self._run(patches, self._layout.bucket(cells), tap))
        # TensorRT's own attention layer sees every row, so a plan takes one image with no padding.
        embeddings = []
        for start, end in itertools.pairwise(patches.offsets):
            one = Patches(
                patches.pixels[start:end], patches.coordinates[start:end], [0, end - start]
            )
            bucket = Bucket(end - start, (end - start) // self._vision.cell_patches)
            embeddings.append((yield from self._run(one, bucket, None)))
        return np.concatenate(embeddings)

    def _run(
        self, patches: Patches, bucket: Bucket, tap: Tap | None
    ) -> Generator[int, None, Floats]:
        program, offsets = self._program, patches.offsets
        padded = offsets + offsets[-1:] * (MAX_PACKED_IMAGES + 1 - len(offsets))
        self._device.enter()
        self._device.upload(self._layout.offsets.address, np.array(padded, np.int32))
        for name, address in self._model.inputs.items():
            self._device.upload(address, getattr(patches, name))

        used = Bucket(offsets[-1], offsets[-1] // self._vision.cell_patches)
        pairs = sum((end - start) ** 2 for start, end in itertools.pairwise(offsets))
        for instructions in self._model.in_slices(bucket):
            if tap:
                self._tap(instructions[0], used, tap)
            yield sum(
                4 * pairs * self._vision.hidden_size
                if instruction.op == IMAGE_ATTENTION.name
                else program.gemm_flops(instruction, used.rows)
                for instruction in instructions
            )
        shape = used.sequences, program.buffers[program.result].width
        return self._device.read(Array(self._model.result, "F32", shape))

    def _tap(self, instruction: Instruction, bucket: Bucket, tap: Tap) -> None:
        assert isinstance(self._model, DirectForward)
        for name, number in instruction.written():
            if (array := self._model.buffer(number, bucket)).dtype == "F32":
                tap(name, self._device.read(array))
