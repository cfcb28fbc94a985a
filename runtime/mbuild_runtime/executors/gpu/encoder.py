"""The encoder on a GPU. It runs at each batch's own size: with no padding, and so no CUDA graph."""

import itertools
from collections.abc import Callable, Generator, Iterator

import numpy as np

from mbuild_plugins.gpu.launch import Array
from mbuild_plugins.schemas import IMAGE_ATTENTION
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.forward import Forward
from mbuild_runtime.executors.interface import MAX_PACKED_IMAGES, Floats, Patches, Tap
from mbuild_runtime.folder.program import Instruction, Program
from mbuild_runtime.folder.spec import VisionSpec

_FEW_CELLS = 130  # every GEMM tile but the largest is for fewer rows


class ImageLayout:
    """A bucket's rows are patches, and its sequences cells. The offsets end in empty images."""

    def __init__(self, address: int, vision: VisionSpec) -> None:
        self.offsets = Array(address, "I32", (MAX_PACKED_IMAGES + 1,))
        self._patches = vision.cell_patches
        self.largest = self.bucket(vision.most_cells)

    def bucket(self, cells: int) -> Bucket:
        return Bucket(cells * self._patches, cells)

    def buckets(self) -> Iterator[Bucket]:
        most = self.largest.sequences
        return map(self.bucket, [*range(1, min(_FEW_CELLS, most)), most])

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
        program, offsets = self._program, patches.offsets
        bucket = self._layout.bucket(offsets[-1] // self._vision.cell_patches)
        padded = offsets + offsets[-1:] * (MAX_PACKED_IMAGES + 1 - len(offsets))
        self._device.enter()
        self._device.upload(self._layout.offsets.address, np.array(padded, np.int32))
        for name, address in self._model.inputs.items():
            self._device.upload(address, getattr(patches, name))

        pairs = sum((end - start) ** 2 for start, end in itertools.pairwise(offsets))
        for instructions in self._model.in_slices(bucket):
            if tap:
                self._tap(instructions[0], bucket, tap)
            yield sum(
                4 * pairs * self._vision.hidden_size
                if instruction.op == IMAGE_ATTENTION.name
                else program.gemm_flops(instruction, bucket.rows)
                for instruction in instructions
            )
        shape = bucket.sequences, program.buffers[program.result].width
        return self._device.read(Array(self._model.result, "F32", shape))

    def _tap(self, instruction: Instruction, bucket: Bucket, tap: Tap) -> None:
        assert isinstance(self._model, DirectForward)
        for name, number in instruction.written():
            if (array := self._model.list.buffer(number, bucket)).dtype == "F32":
                tap(name, self._device.read(array))
