"""The direct forward pass, which submits the target's stored launches in the program's order."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from mbuild_plugins.gpu.launch import Arena, Array
from mbuild_plugins.schemas import ALL_REDUCE, PLACE_ATTRIBUTES, SCHEMAS
from mbuild_runtime.executors.gpu.buckets import Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.nccl import Communicator
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.format.launches import StoredLaunches
from mbuild_runtime.format.program import Instruction, Program


def place_activations(
    arena: Arena, program: Program, launches: StoredLaunches, graph: str, step: Layout
) -> tuple[list[int], list[int]]:
    """Returns the address of each buffer, and of two workspaces.

    Instructions take the workspaces in turn, so that one can read the previous one's partial sums.
    """
    largest = step.largest
    buffers = [
        arena.take(b.dtype, largest.sequences if b.per_sample else largest.rows, b.width).address
        for b in program.buffers
    ]
    ops = [launches.ops[name] for name in {use.op for use in launches.graphs[graph]} if name]
    shapes = {
        (i, op.shape(b.rows, b.sequences)) for i, op in enumerate(ops) for b in step.buckets()
    }
    size = max(tactic.workspace for i, shape in shapes for tactic in ops[i].tactics[shape])
    return buffers, [arena.take("F8_E4M3", size).address for _ in range(2)]


class DirectForward:
    def __init__(
        self,
        device: Device,
        target: GpuTarget,
        graph: str,
        program: Program,
        weights: Mapping[str, Array],
        step: Layout,
    ) -> None:
        self._device, self._target, self.program, self._step = device, target, program, step
        self._uses = target.launches.graphs[graph]
        self.communicator: Communicator | None = None
        """If this is None, collectives are left to the caller of `in_slices`."""

        place_activations(measure := Arena(), program, target.launches, graph, step)
        arena = Arena(device.allocate(measure.used, "a step's activations"))
        self._buffers, workspaces = place_activations(arena, program, target.launches, graph, step)
        self.result = self._buffers[program.result]
        self.outputs = {name: self._buffers[number] for name, number in program.outputs.items()}
        self.inputs = {name: self._buffers[number] for name, number in program.inputs.items()}

        arrays = {name: array.address for name, array in step.arrays(step.largest).items()}
        self._values = [
            arrays
            | self._operands(instruction, weights)
            | {"workspace": workspaces[index % 2], "partial_sums": workspaces[1 - index % 2]}
            for index, instruction in enumerate(program.instructions)
        ]

    def _operands(self, instruction: Instruction, weights: Mapping[str, Array]) -> dict[str, int]:
        schema, attributes = SCHEMAS[instruction.op], instruction.attributes
        buffers = zip((*schema.activations, *schema.outputs), instruction.buffers, strict=True)
        named = zip(schema.weights, instruction.weights, strict=True)
        return (
            {role: self._buffers[number] for role, number in buffers}
            | {role: weights[name].address for role, name in named}
            | {name: int(attributes[name]) for name in PLACE_ATTRIBUTES if name in attributes}
        )

    def buffer(self, number: int, bucket: Bucket) -> Array:
        buffer = self.program.buffers[number]
        rows = bucket.sequences if buffer.per_sample else bucket.rows
        return Array(self._buffers[number], buffer.dtype, (rows, buffer.width))

    def prepare(self, bucket: Bucket) -> Callable[[], None]:
        return lambda: deque(self.in_slices(bucket), maxlen=0).clear()

    def in_slices(self, bucket: Bucket) -> Iterator[Sequence[Instruction]]:
        ops, counts = self._target.launches.ops, self._step.counts(bucket)
        tactics = {
            name: self._target.tactic(name, ops[name].shape(bucket.rows, bucket.sequences))
            for name in {use.op for use in self._uses}
            if name
        }
        splits = 1
        for instruction, use, own in zip(
            self.program.instructions, self._uses, self._values, strict=True
        ):
            if use.op:
                tactic, values = tactics[use.op], own | counts | {"splits": splits}
                splits = tactic.splits if use.next_adds_splits else 1
                for launch in tactic.launches[: -1 if splits > 1 else None]:
                    self._device.launch(launch, values)
            elif self.communicator:
                source, result = (self.buffer(number, bucket) for number in instruction.buffers)
                if instruction.op == ALL_REDUCE.name:
                    self.communicator.all_reduce(source)
                else:
                    self.communicator.all_gather(source, result)
            yield [instruction]

    def close(self) -> None:
        """Does nothing, since the device owns and frees all of this pass's memory."""
