"""The plugin graph as a GPU runs it: narrower activations, and quantization as its own step."""

import onnx
from onnx import TensorProto

from mbuild.trace import hidden_name
from mbuild_plugins import schemas

_FP8_GEMMS = (schemas.FP8_GEMM.name, schemas.FP8_STATIC_GEMM.name)
# The residual stream, the rotary table and the result stay float32. All else is BF16.
_WIDE_OPS = (schemas.ROTARY_TABLE.name, schemas.GRID_ROTARY_TABLE.name, schemas.RESIDUAL_ADD.name)


def specialise(model: onnx.ModelProto, *, w8a8: bool) -> onnx.ModelProto:
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    values = {value.name: value for value in graph.value_info}
    for node in graph.node:
        wide = node.op_type in _WIDE_OPS or node.output[0] == hidden_name(0)
        if not wide and node.output[0] in values:
            values[node.output[0]].type.tensor_type.elem_type = TensorProto.BFLOAT16

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type in _FP8_GEMMS and w8a8:
            _quantize_input(graph, node, nodes, values)
        elif node.op_type in _FP8_GEMMS:
            node.op_type = schemas.FP8_GEMM.name
            del node.input[3:]
        nodes.append(node)

    used = {name for node in nodes for name in (*node.input, *node.output)}
    result.graph.CopyFrom(
        onnx.helper.make_graph(
            nodes,
            graph.name,
            [value for value in graph.input if value.name in used],
            graph.output,
            value_info=[value for value in graph.value_info if value.name in used],
        )
    )
    return result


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
    producer.op_type = schemas.QUANTIZING[producer.op_type, bool(input_scale)].name
    producer.input.extend(input_scale)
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
