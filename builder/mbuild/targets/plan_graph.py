"""The plugin graph as TensorRT takes it.

Paged attention and FP8 GEMMs stay plugins. Every other op becomes standard ONNX ops in BF16, which
TensorRT fuses and tunes for itself.
"""

from dataclasses import replace

import onnx

from mbuild.graph.lowering import lower
from mbuild.targets.gpu_graph import drop_input_scales, narrowed, with_nodes
from mbuild.targets.standard_ops import StandardOps
from mbuild.targets.stored_launches import LaunchCollector
from mbuild_plugins import schemas
from mbuild_plugins.gpu.tensorrt_plugins import FIELD, PLUGIN_OPS, Node
from mbuild_plugins.gpu.tiles import Architecture
from mbuild_runtime.executors.gpu.buckets import Layout


def plan_graph(
    model: onnx.ModelProto,
    collector: LaunchCollector,
    step: Layout,
    architecture: Architecture,
    *,
    w8a8: bool,
) -> onnx.ModelProto:
    """Adds the plugins' launches to `collector`."""
    model = narrowed(model)
    if not w8a8:
        drop_input_scales(model.graph)
    program, ops = lower(model.graph), StandardOps(model.graph)
    for node, instruction in zip(model.graph.node, program.instructions, strict=True):
        if node.op_type not in PLUGIN_OPS:
            ops.expand(node)
            continue
        attributes = instruction.attributes
        if w8a8 and node.op_type != schemas.PAGED_WINDOW_ATTENTION.name:
            attributes = {"quantize_input": 1}
        name = collector.add_op(program, replace(instruction, attributes=attributes), step)
        op = collector.launches.ops[name]
        described = Node(
            name,
            {key: int(attributes[key]) for key in schemas.PLACE_ATTRIBUTES if key in attributes},
            op.buffers["out"].width,
            max(tactic.workspace for tactics in op.tactics.values() for tactic in tactics),
        )
        # TensorRT finds and makes the node's plugin by these attributes.
        fields = {"plugin_namespace": schemas.DOMAIN, "plugin_version": str(schemas.VERSION)}
        fields[FIELD] = described.to_json()
        node.ClearField("attribute")
        node.attribute.extend(onnx.helper.make_attribute(*field) for field in fields.items())
        ops.nodes.append(node)

    result = with_nodes(model, ops.nodes)
    # TensorRT refuses the FP8 type before sm89, and only the plugins look inside such a weight.
    for value in () if architecture.fp8 else result.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT8E4M3FN:
            value.type.tensor_type.elem_type = onnx.TensorProto.INT8
    return result
