"""The plugin graph as a GPU runs it: narrower activations, and its own fusions."""

from collections.abc import Sequence

import onnx
from onnx import TensorProto

from mbuild.graph.trace import hidden_name
from mbuild_plugins import panels, schemas
from mbuild_plugins.gpu.launch import ceil_div
from mbuild_runtime.executors.gpu.weights import SHARD

_FP8_GEMMS = (schemas.FP8_GEMM.name, schemas.FP8_STATIC_GEMM.name)
# The residual stream, the rotary table and the result stay float32. All else is BF16.
_WIDE_OPS = (schemas.ROTARY_TABLE.name, schemas.GRID_ROTARY_TABLE.name, schemas.RESIDUAL_ADD.name)


def specialize(model: onnx.ModelProto, *, w8a8: bool, head_shards: int = 1) -> onnx.ModelProto:
    """The graph that the direct executor runs."""
    model = narrowed(model)
    graph, nodes = model.graph, list[onnx.NodeProto]()
    values = {value.name: value for value in graph.value_info}
    if not w8a8:
        drop_input_scales(graph)
    for node in graph.node:
        if node.op_type in _FP8_GEMMS and w8a8:
            _quantize_input(graph, node, nodes, values)
        if node.op_type == schemas.SWIGLU.name:
            assert nodes[-1].output == node.input
            nodes[-1].op_type = schemas.GATED[nodes[-1].op_type].name
            nodes[-1].output[:] = node.output
        else:
            nodes.append(node)
    if head_shards > 1:
        nodes += _shard_head(graph, nodes[-1], head_shards)
    return with_nodes(model, nodes)


def narrowed(model: onnx.ModelProto) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    values = {value.name: value for value in result.graph.value_info}
    for node in result.graph.node:
        wide = node.op_type in _WIDE_OPS or node.output[0] == hidden_name(0)
        if not wide and node.output[0] in values:
            values[node.output[0]].type.tensor_type.elem_type = TensorProto.BFLOAT16
    return result


def drop_input_scales(graph: onnx.GraphProto) -> None:
    """W8A16 has no use for them."""
    for node in graph.node:
        if node.op_type == schemas.FP8_STATIC_GEMM.name:
            node.op_type = schemas.FP8_GEMM.name
            del node.input[3:]


def with_nodes(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> onnx.ModelProto:
    """The model with these nodes, and only the inputs and values that they use."""
    graph, used = model.graph, {name for node in nodes for name in (*node.input, *node.output)}
    inputs, values = (
        [v for v in each if v.name in used] for each in (graph.input, graph.value_info)
    )
    new = onnx.helper.make_graph(nodes, graph.name, inputs, graph.output, value_info=values)
    return onnx.helper.make_model(
        new, opset_imports=model.opset_import, ir_version=model.ir_version
    )


def _shard_head(graph: onnx.GraphProto, head: onnx.NodeProto, ranks: int) -> list[onnx.NodeProto]:
    """Has the head compute one rank's share of the logits. Returns the nodes that join them."""
    [weight] = [value for value in graph.input if value.name == head.input[1]]
    vocabulary, hidden = (dim.dim_value for dim in weight.type.tensor_type.shape.dim)
    width, [logits] = ceil_div(vocabulary, ranks * panels.WIDTH) * head.output
    head.input[1], head.output[0] = f"{weight.name}{SHARD}", f"{logits}{SHARD}"
    shards, typed = f"{logits}.shards", onnx.helper.make_tensor_value_info
    graph.input.append(typed(head.input[1], TensorProto.BFLOAT16, [width, hidden]))
    for name, size in ((head.output[0], width), (shards, ranks * width)):
        graph.value_info.append(typed(name, TensorProto.FLOAT, [schemas.SAMPLES, size]))
    return [
        onnx.helper.make_node(schemas.ALL_GATHER.name, head.output, [shards]),
        onnx.helper.make_node(schemas.JOIN_SHARDS.name, [shards], [logits], ranks=ranks),
    ]


def _quantize_input(
    graph: onnx.GraphProto,
    gemm: onnx.NodeProto,
    nodes: list[onnx.NodeProto],
    values: dict[str, onnx.ValueInfoProto],
) -> None:
    """Has the node before the GEMM write FP8, or adds one that does."""
    x, weight, scale, *input_scale = gemm.input
    codes, row_scale = f"{x}.fp8", f"{x}.scale"
    producer = nodes[-1]
    fusable = (producer.op_type, bool(input_scale)) in schemas.QUANTIZING
    if not fusable or producer.output[0] != x or sum(x in n.input for n in graph.node) > 1:
        producer = onnx.helper.make_node(
            schemas.COPY.name, [x], [codes], f"{gemm.name}.quantize", domain=schemas.DOMAIN
        )
        nodes.append(producer)
    plain = schemas.SCHEMAS[producer.op_type]
    producer.op_type = schemas.QUANTIZING[plain.name, bool(input_scale)].name
    first_of_step = len(plain.inputs) - len(plain.step)
    producer.input[first_of_step:first_of_step] = input_scale
    producer.output[:] = [codes, *producer.output[1:], row_scale]
    gemm.op_type = schemas.W8A8_GEMM.name
    gemm.input[:] = [codes, row_scale, weight, scale]

    rows, width = values[x].type.tensor_type.shape.dim
    for name, dtype, size in (
        (codes, TensorProto.FLOAT8E4M3FN, width.dim_value),
        (row_scale, TensorProto.FLOAT, 1),
    ):
        graph.value_info.append(
            onnx.helper.make_tensor_value_info(name, dtype, [rows.dim_param, size])
        )
