"""Lowers the plugin graph to a program: one instruction for each node, over reused buffers."""

from collections import defaultdict

import onnx_ir as ir

from mbuild.graph.nodes import attributes_of, inputs_of, name_of, shape_of
from mbuild_plugins.dtypes import from_onnx
from mbuild_plugins.schemas import ALL_REDUCE, SAMPLES, SCHEMAS
from mbuild_runtime.format.program import Buffer, Instruction, Program
from mbuild_runtime.format.tensor_file import TensorType


def lower(graph: ir.Graph) -> Program:
    """A buffer is reused after its last reader, so that a step's activations stay in cache."""
    last_readers = {value: node for node in graph for value in node.inputs}
    allocator = _BufferAllocator()
    inputs: dict[str, int] = {}
    weights: dict[str, TensorType] = {}
    instructions = []
    for node in graph:
        schema = SCHEMAS[node.op_type]
        reads = inputs_of(node)[: len(schema.activations)]
        own_weights = inputs_of(node)[len(reads) :][: len(schema.weights)]
        for value in reads:
            if value not in allocator.numbers:
                inputs[name_of(value)] = allocator.assign(value, reuse=False)
        if schema is ALL_REDUCE:  # it sums in place
            allocator.numbers[node.outputs[0]] = allocator.numbers[reads[0]]
        else:
            for value in node.outputs:
                allocator.assign(value, reuse=True)
            for value in dict.fromkeys([*reads, *node.outputs]):
                kept = value.is_graph_input() or value.is_graph_output()
                if not kept and last_readers.get(value, node) is node:
                    allocator.release(value)

        weights |= {name_of(w): TensorType(_dtype(w), tuple(shape_of(w))) for w in own_weights}
        instructions.append(
            Instruction(
                op=node.op_type,
                buffers=[allocator.numbers[value] for value in (*reads, *node.outputs)],
                weights=[name_of(value) for value in own_weights],
                attributes=attributes_of(node),
                outputs=[name_of(value) for value in node.outputs],
            )
        )
    outputs = {name_of(value): allocator.numbers[value] for value in graph.outputs}
    return Program(allocator.buffers, weights, instructions, inputs, outputs)


class _BufferAllocator:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.numbers: dict[ir.Value, int] = {}
        self._free: defaultdict[Buffer, list[int]] = defaultdict(list)

    def assign(self, value: ir.Value, *, reuse: bool) -> int:
        rows, width = shape_of(value)
        buffer = Buffer(_dtype(value), width, per_sample=rows == SAMPLES)
        if reuse and self._free[buffer]:
            self.numbers[value] = self._free[buffer].pop()
        else:
            self.numbers[value] = len(self.buffers)
            self.buffers.append(buffer)
        return self.numbers[value]

    def release(self, value: ir.Value) -> None:
        number = self.numbers[value]
        self._free[self.buffers[number]].append(number)


def _dtype(value: ir.Value) -> str:
    assert value.dtype is not None
    return from_onnx(value.dtype)
