"""Rewrites the plugin graph for TensorRT.

An op that standard_ops.py can write becomes standard ONNX in BF16, which TensorRT fuses and tunes.
The others, such as paged attention and the quantized GEMMs, stay plugins. So does a router, whose
logits TensorRT's GEMM would round to BF16.
"""

import math
from dataclasses import replace

import onnx_ir as ir

from mbuild.graph.lowering import lower
from mbuild.graph.nodes import inputs_of, name_of, remove_unused_inputs, set_inputs
from mbuild.targets.gpu_graph import (
    drop_input_scales,
    is_router,
    takes_fp8_input,
    with_bf16_activations,
)
from mbuild.targets.standard_ops import EXPANSIONS, expand
from mbuild.targets.stored_launches import LaunchCollector
from mbuild_plugins import schemas
from mbuild_plugins.gpu.tensorrt_plugins import FIELD, PluginConfig
from mbuild_runtime.executors.gpu.buckets import Layout

_MAX_VOLUME = 2**31 - 1
"""The most elements that every version of TensorRT allows in one tensor."""


def plan_graph(
    model: ir.Model, collector: LaunchCollector, step: Layout, *, w8a8: bool
) -> ir.Model:
    """Returns the graph to build a plan from, and adds its plugins' launches to `collector`."""
    model = with_bf16_activations(model)
    graph = model.graph
    if not w8a8:
        drop_input_scales(graph)
    program = lower(graph)
    routers = [node for node in graph if is_router(node)]
    for node, instruction in zip(list(graph), program.instructions, strict=True):
        if node.op_type in EXPANSIONS and node not in routers:
            expand(graph, node)
            continue
        attributes = instruction.attributes
        if w8a8 and takes_fp8_input(node.op_type, attributes):
            instruction = replace(instruction, attributes=attributes | {"quantize_input": 1})
        name = collector.add_op(program, instruction, step)
        op = collector.launches.ops[name]
        config = PluginConfig(
            op=name,
            cache_slot={k: int(v) for k, v in attributes.items() if k in schemas.PLACE_ATTRIBUTES},
            width=op.buffers["out"].width,
            float32=op.buffers["out"].dtype == "F32",
            workspace=max(each.workspace for tactics in op.tactics.values() for each in tactics),
        )
        _set_plugin_fields(node, config)
        if node.op_type in schemas.EXPERTS:
            [offsets] = (value for value in graph.inputs if value.name == "sequence_offsets")
            set_inputs(node, [*inputs_of(node), offsets])

    remove_unused_inputs(graph)
    # TensorRT takes no UINT8 in a plugin, no FP8 before sm89, and no network with FP8 beside INT8.
    # Only the plugins look inside such a weight, so all are declared as INT8.
    for value in graph.inputs:
        if value.dtype in (ir.DataType.UINT8, ir.DataType.FLOAT8E4M3FN):
            value.type = ir.TensorType(ir.DataType.INT8)
        # A stack of experts may be too large as it is, and is then declared as 64-bit words.
        kind = program.weights.get(name_of(value))
        if kind and math.prod(kind.shape) > _MAX_VOLUME:
            value.type = ir.TensorType(ir.DataType.INT64)
            value.shape = ir.Shape([kind.shape[0], kind.nbytes // kind.shape[0] // 8])
    return model


def _set_plugin_fields(node: ir.Node, config: PluginConfig) -> None:
    """TensorRT finds and makes a node's plugin by these attributes."""
    fields = {
        "plugin_namespace": schemas.DOMAIN,
        "plugin_version": str(schemas.VERSION),
        FIELD: config.to_json(),
    }
    node.attributes.clear()
    node.attributes.update({name: ir.AttrString(name, text) for name, text in fields.items()})
