"""The direct forward pass: the step program's launches, in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from mbuild_plugins.gpu.launch import Arena, Array, Call, Launch, Setup
from mbuild_plugins.gpu.launchers import LAUNCHERS
from mbuild_plugins.schemas import ALL_REDUCE, SCHEMAS
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.folder.program import Instruction, Program


class LaunchList:
    """Lays a program's buffers out in `arena`. The workspace is whatever follows them."""

    def __init__(
        self,
        setup: Setup,
        program: Program,
        weights: Mapping[str, Array],
        step: Layout,
        arena: Arena,
    ) -> None:
        self._setup, self.program, self._weights, self._step = setup, program, weights, step
        largest = step.largest
        self._addresses = [
            arena.take(
                b.dtype, largest.sequences if b.per_sample else largest.rows, b.width
            ).address
            for b in program.buffers
        ]
        self._workspace = arena.address + arena.used

    def buffer(self, number: int, bucket: Bucket) -> Array:
        buffer = self.program.buffers[number]
        rows = bucket.sequences if buffer.per_sample else bucket.rows
        return Array(self._addresses[number], buffer.dtype, (rows, buffer.width))

    def _call(self, instruction: Instruction, bucket: Bucket) -> Call:
        schema = SCHEMAS[instruction.op]
        buffers = zip((*schema.activations, *schema.outputs), instruction.buffers, strict=True)
        weights = zip(schema.weights, instruction.weights, strict=True)
        arrays = {name: self.buffer(number, bucket) for name, number in buffers}
        arrays |= {name: self._weights[weight] for name, weight in weights}
        if schema.step:
            arrays |= self._step.arrays(bucket)
        return Call(self._setup, arrays, instruction.attributes, Arena(self._workspace))

    def launches(self, instruction: Instruction, bucket: Bucket) -> list[Launch]:
        summed = instruction.op == ALL_REDUCE.name
        return [] if summed else LAUNCHERS[instruction.op](self._call(instruction, bucket))

    def survey(self) -> tuple[list[Launch], int]:
        """The launches of each kind of instruction in every bucket, and the workspace's bytes."""
        program = self.program
        kinds = {
            (
                i.op,
                *(program.buffers[n] for n in i.buffers),
                *map(program.weights.get, i.weights),
            ): i
            for i in program.instructions
            if i.op != ALL_REDUCE.name
        }
        launches, workspace = [], 0
        for bucket in self._step.buckets():
            for instruction in kinds.values():
                launches += LAUNCHERS[instruction.op](call := self._call(instruction, bucket))
                workspace = max(workspace, call.workspace.used)
        return launches, workspace


class DirectForward:
    warms_up = False

    def __init__(
        self,
        device: Device,
        setup: Setup,
        program: Program,
        weights: Mapping[str, Array],
        step: Layout,
    ) -> None:
        _, workspace = LaunchList(setup, program, weights, step, measure := Arena()).survey()
        arena = Arena(device.allocate(measure.used + workspace, "a step's activations"))
        self._device = device
        self.list = LaunchList(setup, program, weights, step, arena)
        self.result = self.list.buffer(program.result, step.largest).address
        self.inputs = {
            name: self.list.buffer(number, step.largest).address
            for name, number in program.inputs.items()
        }

    def enqueue(self, bucket: Bucket) -> None:
        self._launch(self.list.program.instructions, bucket)

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        for instruction in self.list.program.instructions:
            self._launch([instruction], bucket)
            yield [instruction]

    def between_sums(self, bucket: Bucket) -> Iterator[tuple[Callable[[], None], Array | None]]:
        """What queues each part, and the array that is summed over the ranks after it."""
        part = []
        for instruction in self.list.program.instructions:
            part.append(instruction)
            if instruction.op == ALL_REDUCE.name:
                yield (
                    partial(self._launch, part, bucket),
                    self.list.buffer(instruction.buffers[0], bucket),
                )
                part = []
        yield partial(self._launch, part, bucket), None

    def _launch(self, instructions: list[Instruction], bucket: Bucket) -> None:
        for instruction in instructions:
            for launch in self.list.launches(instruction, bucket):
                self._device.launch(launch)

    def close(self) -> None:
        """The device owns all of its memory."""
