"""Rewrites the plugin graph for TensorRT.

An op that standard_ops.py can write becomes standard ONNX in BF16, which TensorRT fuses and tunes.
The others, such as paged attention and the quantized GEMMs, stay plugins.
"""

from dataclasses import replace

import onnx_ir as ir

from mbuild.graph.lowering import lower
from mbuild.graph.nodes import remove_unused_inputs
from mbuild.targets.gpu_graph import drop_input_scales, takes_fp8_input, with_bf16_activations
from mbuild.targets.standard_ops import EXPANSIONS, expand
from mbuild.targets.stored_launches import LaunchCollector
from mbuild_plugins import schemas
from mbuild_plugins.gpu.tensorrt_plugins import FIELD, PluginConfig
from mbuild_runtime.executors.gpu.buckets import Layout


def plan_graph(
    model: ir.Model, collector: LaunchCollector, step: Layout, *, w8a8: bool
) -> ir.Model:
    """Returns the graph to build a plan from, and adds its plugins' launches to `collector`."""
    model = with_bf16_activations(model)
    graph = model.graph
    if not w8a8:
        drop_input_scales(graph)
    program = lower(graph)
    for node, instruction in zip(list(graph), program.instructions, strict=True):
        if node.op_type in EXPANSIONS:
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

    remove_unused_inputs(graph)
    # TensorRT takes no UINT8 in a plugin, no FP8 before sm89, and no network with FP8 beside INT8.
    # Only the plugins look inside such a weight, so all are declared as INT8.
    for value in graph.inputs:
        if value.dtype in (ir.DataType.UINT8, ir.DataType.FLOAT8E4M3FN):
            value.type = ir.TensorType(ir.DataType.INT8)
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
