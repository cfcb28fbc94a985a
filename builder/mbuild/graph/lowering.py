"""Lowers the plugin graph to a step program."""

from collections import defaultdict

import onnx

from mbuild_plugins.dtypes import from_onnx
from mbuild_plugins.schemas import ALL_REDUCE, SAMPLES, SCHEMAS
from mbuild_runtime.format.program import Buffer, Instruction, Program
from mbuild_runtime.format.tensor_file import TensorType


def lower(graph: onnx.GraphProto) -> Program:
    """One instruction a node. A buffer is reused after its last reader, so steps stay in cache."""
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type for value in values}
    last_reader = {name: index for index, node in enumerate(graph.node) for name in node.input}
    result = graph.output[0].name

    buffers: list[Buffer] = []
    free: defaultdict[Buffer, list[int]] = defaultdict(list)
    homes: dict[str, int] = {}
    inputs: dict[str, int] = {}
    instructions = []

    def place(name: str, *, reuse: bool) -> int:
        rows, width = types[name].shape.dim
        dtype = from_onnx(types[name].elem_type)
        shape = Buffer(dtype, width.dim_value, per_sample=rows.dim_param == SAMPLES)
        if reuse and free[shape]:
            return free[shape].pop()
        buffers.append(shape)
        return len(buffers) - 1

    for index, node in enumerate(graph.node):
        schema = SCHEMAS[node.op_type]
        reads = node.input[: len(schema.activations)]
        for name in reads:
            if name not in homes:
                homes[name] = inputs[name] = place(name, reuse=False)
        in_place = schema is ALL_REDUCE
        for name in node.output:
            homes[name] = homes[reads[0]] if in_place else place(name, reuse=True)
        instructions.append(
            Instruction(
                op=node.op_type,
                buffers=[homes[name] for name in (*reads, *node.output)],
                weights=node.input[len(reads) : len(reads) + len(schema.weights)],
                attributes={a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
                outputs=list(node.output),
            )
        )
        for name in () if in_place else dict.fromkeys([*reads, *node.output]):
            if name != result and name not in inputs and last_reader.get(name, index) == index:
                free[buffers[homes[name]]].append(homes[name])
    weights = {
        name: TensorType(
            from_onnx(types[name].elem_type), tuple(d.dim_value for d in types[name].shape.dim)
        )
        for instruction in instructions
        for name in instruction.weights
    }
    return Program(buffers, weights, instructions, inputs, homes[result])
