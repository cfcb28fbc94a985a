"""Lowers the plugin graph to the CPU's step program."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx

from mbuild.trace import SAMPLES
from mbuild_plugins.schemas import SCHEMAS
from mbuild_runtime.executors.cpu import TARGET_VERSION
from mbuild_runtime.folder.program import Buffer, Instruction, Program


def build(model: onnx.ModelProto, folder: Path) -> dict[str, Any]:
    """Writes the target's files, and returns its entry in the manifest."""
    lower(model.graph).write(folder)
    return {"version": TARGET_VERSION}


def lower(graph: onnx.GraphProto) -> Program:
    """One instruction a node. A buffer is reused after its last reader, so steps stay in cache."""
    types = {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}
    last_reader = {name: index for index, node in enumerate(graph.node) for name in node.input}
    result = graph.output[0].name

    buffers: list[Buffer] = []
    free: defaultdict[Buffer, list[int]] = defaultdict(list)
    homes: dict[str, int] = {}
    instructions = []
    for index, node in enumerate(graph.node):
        for name in node.output:
            rows, width = types[name].shape.dim
            shape = Buffer(width.dim_value, per_sample=rows.dim_param == SAMPLES)
            if not free[shape]:
                free[shape].append(len(buffers))
                buffers.append(shape)
            homes[name] = free[shape].pop()

        schema = SCHEMAS[node.op_type]
        reads = node.input[: len(schema.activations)]
        instructions.append(
            Instruction(
                op=node.op_type,
                buffers=[homes[name] for name in (*reads, *node.output)],
                weights=node.input[len(reads) : len(reads) + len(schema.weights)],
                attributes={a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
                outputs=list(node.output),
            )
        )
        for name in dict.fromkeys([*reads, *node.output]):
            if name != result and last_reader.get(name, index) == index:
                free[buffers[homes[name]]].append(homes[name])
    return Program(buffers, instructions, logits=homes[result])
