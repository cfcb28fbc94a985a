"""Rewrites the plugin graph for a GPU: BF16 activations, and the fusions that its kernels have."""

from collections.abc import Mapping

import onnx_ir as ir

from mbuild.graph.nodes import (
    attributes_of,
    inputs_of,
    plugin_node,
    producer_of,
    remove_unused_inputs,
    set_inputs,
    shape_of,
)
from mbuild.graph.trace import hidden_name
from mbuild_plugins import panels, schemas
from mbuild_plugins.gpu.launch import ceil_div
from mbuild_plugins.gpu.launchers.quantized import MIN_W8A8_GROUP
from mbuild_plugins.weight_formats.fp8 import FP8
from mbuild_plugins.weight_formats.grouped import grouped_format
from mbuild_runtime.executors.gpu.weights import SHARD

_FP8_OPS = (schemas.FP8_GEMM.name, schemas.FP8_STATIC_GEMM.name, FP8.experts.name)
_BLOCK_FP8_OPS = (schemas.BLOCK_FP8_GEMM.name, grouped_format("fp8", 128, "F32").experts.name)
_ROTARY_TABLES = (schemas.ROTARY_TABLE.name, schemas.GRID_ROTARY_TABLE.name)


def specialize(model: ir.Model, *, w8a8: bool, head_shards: int = 1) -> ir.Model:
    """Returns the graph that the direct executor runs."""
    model = with_bf16_activations(model)
    graph = model.graph
    if not w8a8:
        drop_input_scales(graph)
    for node in list(graph):
        if w8a8 and takes_fp8_input(node.op_type, attributes_of(node)):
            if node.op_type in schemas.EXPERTS:  # they quantize for both of their GEMMs
                node.attributes["quantize_input"] = ir.AttrInt64("quantize_input", 1)
            else:
                _quantize_input(graph, node)
        elif node.op_type == schemas.SWIGLU.name:
            _fuse_swiglu(graph, node)
    if head_shards > 1:
        _shard_head(graph, head_shards)
    remove_unused_inputs(graph)
    return model


def takes_fp8_input(op: str, attributes: Mapping[str, float]) -> bool:
    """Whether the op is a GEMM or a mixture of experts that can run as W8A8."""
    if op in _BLOCK_FP8_OPS:
        return attributes["group_size"] >= MIN_W8A8_GROUP
    return op in _FP8_OPS


def with_bf16_activations(model: ir.Model) -> ir.Model:
    """Returns a copy, in which only the values of `_stays_float32` are not BF16."""
    model = model.clone()
    for node in model.graph:
        if not _stays_float32(node):
            node.outputs[0].type = ir.TensorType(ir.DataType.BFLOAT16)
    return model


def is_router(node: ir.Node) -> bool:
    return any(
        use.node.op_type in schemas.EXPERTS and use.idx == 1 for use in node.outputs[0].uses()
    )


def _stays_float32(node: ir.Node) -> bool:
    """Whether it writes the residual stream, a rotary table, router logits or an output."""
    out = node.outputs[0]
    if out.name == hidden_name(0) or out.is_graph_output():
        return True
    if node.op_type == schemas.RESIDUAL_ADD.name:  # which also adds a shared expert to the others
        return inputs_of(node)[0].dtype == ir.DataType.FLOAT
    return node.op_type in _ROTARY_TABLES or is_router(node)


def drop_input_scales(graph: ir.Graph) -> None:
    """W8A16 leaves activations unquantized, and so has no use for a static input scale."""
    for node in graph:
        if node.op_type == schemas.FP8_STATIC_GEMM.name:
            node.op_type = schemas.FP8_GEMM.name
            node.resize_inputs(len(schemas.FP8_GEMM.inputs))


def _fuse_swiglu(graph: ir.Graph, swiglu: ir.Node) -> None:
    """Has the GEMM before the SwiGLU apply it, if that GEMM has such a variant."""
    [gate_up], [result] = inputs_of(swiglu), swiglu.outputs
    gemm = producer_of(gate_up)
    if gemm.op_type in schemas.GATED:
        gemm.op_type = schemas.GATED[gemm.op_type].name
        result.replace_all_uses_with(gate_up)
        graph.remove(swiglu, safe=True)
        gate_up.name, gate_up.shape = result.name, result.shape


def _quantize_input(graph: ir.Graph, gemm: ir.Node) -> None:
    """Makes the GEMM W8A8. The node before it then writes FP8, or a new node does."""
    blocks = gemm.op_type == schemas.BLOCK_FP8_GEMM.name
    w8a8, (x, *tensors) = schemas.BLOCK_W8A8_GEMM if blocks else schemas.W8A8_GEMM, inputs_of(gemm)
    weights, input_scale = tensors[: len(w8a8.weights)], tensors[len(w8a8.weights) :]
    static, writer, codes = bool(input_scale), producer_of(x), x
    if (writer.op_type, static) not in schemas.QUANTIZING or x.index() != 0 or len(x.uses()) > 1:
        codes = ir.val(x.name, x.dtype, x.shape)
        writer = plugin_node(schemas.COPY, [x], [codes], f"{gemm.name}.quantize")
        graph.insert_before(gemm, writer)

    plain, operands = schemas.SCHEMAS[writer.op_type], inputs_of(writer)
    end_of_weights = len(plain.activations) + len(plain.weights)
    writer.op_type = schemas.QUANTIZING[plain.name, static].name
    set_inputs(writer, [*operands[:end_of_weights], *input_scale, *operands[end_of_weights:]])
    writer.resize_outputs(len(plain.outputs) + 1)
    row_scale = writer.outputs[-1]
    row_scale.name, row_scale.type = f"{x.name}.scale", ir.TensorType(ir.DataType.FLOAT)
    row_scale.shape = ir.Shape([shape_of(x)[0], 1])
    codes.name, codes.type = f"{x.name}.fp8", ir.TensorType(ir.DataType.FLOAT8E4M3FN)

    gemm.op_type = w8a8.name
    set_inputs(gemm, [codes, row_scale, *weights])


def _shard_head(graph: ir.Graph, ranks: int) -> None:
    """Has each rank compute its share of the logits, and then join all of the shares."""
    share = graph.outputs[0]
    head = producer_of(share)
    float32, first_weight = ir.DataType.FLOAT, len(schemas.SCHEMAS[head.op_type].activations)
    width = ceil_div(shape_of(share)[1], ranks * panels.WIDTH) * panels.WIDTH

    for index, whole in list(enumerate(inputs_of(head)))[first_weight:]:
        own = ir.val(f"{whole.name}{SHARD}", whole.dtype, [width, *shape_of(whole)[1:]])
        graph.inputs.append(own)
        head.replace_input_with(index, own)
    logits = ir.val(share.name, float32, share.shape)
    shares = ir.val(f"{share.name}.shards", float32, [schemas.SAMPLES, ranks * width])
    share.name, share.shape = f"{share.name}{SHARD}", ir.Shape([schemas.SAMPLES, width])
    graph.append(plugin_node(schemas.ALL_GATHER, [share], [shares]))
    graph.append(plugin_node(schemas.JOIN_SHARDS, [shares], [logits], ranks=ranks))
    graph.outputs[0] = logits
