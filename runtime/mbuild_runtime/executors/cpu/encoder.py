"""Runs the image encoder on the CPU, in slices of a fraction of a second.

Between two attentions every op treats rows alone, so such a stage runs a block of rows at a time.
The MLP's wide activations then never exist for a whole image.
"""

import itertools
from collections.abc import Generator, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.schemas import IMAGE_ATTENTION, MERGE_PATCHES
from mbuild_runtime import _core
from mbuild_runtime.executors.cpu.fusion import fuse_swiglu
from mbuild_runtime.executors.interface import Tap
from mbuild_runtime.format.program import Instruction, Program
from mbuild_runtime.images.patches import Patches
from mbuild_runtime.utils.arrays import Floats

_BLOCK_ROWS = 512
# Each call of attention lays out its head's keys again, so a call takes many queries.
_QUERIES_PER_CALL = 6144


class CpuEncoder:
    def __init__(
        self,
        core: _core.CpuExecutor,
        program: Program,
        weights: Mapping[str, NDArray[np.uint8]],
        cell_patches: int,
    ) -> None:
        program = fuse_swiglu(program)
        self._core, self._program, self._weights = core, program, weights
        self._cell_patches = cell_patches
        self._block_rows = max(_BLOCK_ROWS // cell_patches, 1) * cell_patches
        stages = itertools.groupby(program.instructions, lambda i: i.op == IMAGE_ATTENTION.name)
        self._stages = [(attends, list(stage)) for attends, stage in stages]

        self._whole_buffers = set(program.outputs.values())
        """The buffers that pass from one stage to another, and so hold every row at once."""
        for attends, stage in self._stages:
            written: set[int] = set()
            for instruction in stage:
                reads = instruction.buffers[: -len(instruction.outputs)]
                self._whole_buffers |= {*instruction.buffers} if attends else {*reads} - written
                written |= {*instruction.buffers[len(reads) :]}

    def encode(self, patches: Patches, tap: Tap | None = None) -> Generator[int, None, Floats]:
        total = patches.offsets[-1]
        arrays = [
            np.empty(
                (self._rows(n, total if n in self._whole_buffers else self._block_rows), b.width),
                np.float32,
            )
            for n, b in enumerate(self._program.buffers)
        ]
        for name, number in self._program.inputs.items():
            arrays[number] = getattr(patches, name)
        for attends, stage in self._stages:
            if attends:
                for start, end in itertools.pairwise(patches.offsets):
                    yield from self._attend(
                        stage[0], [arrays[n][start:end] for n in stage[0].buffers]
                    )
                continue
            for start in range(0, total, self._block_rows):
                rows = min(self._block_rows, total - start)
                block = [self._block(n, array, start, rows) for n, array in enumerate(arrays)]
                for instruction in stage:
                    yield self._run(instruction, block, tap)
        return arrays[self._program.result]

    def _rows(self, number: int, patches: int) -> int:
        return (
            patches // self._cell_patches if self._program.buffers[number].per_sample else patches
        )

    def _block(self, number: int, array: Floats, start: int, rows: int) -> Floats:
        first = self._rows(number, start) if number in self._whole_buffers else 0
        return array[first : first + self._rows(number, rows)]

    def _run(self, instruction: Instruction, block: list[Floats], tap: Tap | None) -> int:
        arrays = [block[number] for number in instruction.buffers]
        if instruction.op == MERGE_PATCHES.name:
            arrays[1][:] = arrays[0].reshape(arrays[1].shape)
        else:
            weights = [self._weights[name] for name in instruction.weights]
            self._core.call(instruction.op, arrays, weights, instruction.attributes)
        if tap:
            for name, number in instruction.written():
                tap(name, block[number])
        return self._program.gemm_flops(instruction, len(arrays[0]))

    def _attend(self, instruction: Instruction, arrays: list[Floats]) -> Iterator[int]:
        keys, dim = arrays[1].shape
        parts = -(-keys // _QUERIES_PER_CALL)
        bounds = [keys * part // parts for part in range(parts + 1)]
        for head in range(int(instruction.attributes["heads"])):
            for first, end in itertools.pairwise(bounds):
                part = {"head": head, "first_row": first, "rows": end - first}
                self._core.call(instruction.op, arrays, [], instruction.attributes | part)
                yield 4 * (end - first) * keys * dim
