"""Applies the rules, and accounts for every node against the spec."""

from collections import Counter

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

from mbuild.inject.rules import plugin_rules
from mbuild_plugins import schemas
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.folder.spec import DecoderSpec

_GEMMS = {
    "bf16": schemas.BF16_GEMM,
    "fp8": schemas.FP8_GEMM,
    "fp8_static": schemas.FP8_STATIC_GEMM,
}

_PAGING_INPUTS: dict[str, tuple[ir.DataType, int | str]] = {
    "sequence_offsets": (ir.DataType.INT32, "sequence_bounds"),
    "table_offsets": (ir.DataType.INT32, "tables"),
    "page_table": (ir.DataType.INT32, "listed_pages"),
    "kv_pool": (ir.DataType.INT64, 1),
}


def expected_plugins(spec: DecoderSpec) -> Counter[str]:
    once = (schemas.EMBEDDING, schemas.ROTARY_TABLE, schemas.RMS_NORM, schemas.GATHER_ROWS)
    nodes = [*once, schemas.BF16_GEMM]
    for layer in spec.layers:
        nodes += [schemas.PAGED_WINDOW_ATTENTION, schemas.SWIGLU, *[schemas.ADD_RMS_NORM] * 2]
        nodes += [_GEMMS[kind] for kind in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        nodes += [schemas.BIAS_ADD] * spec.qkv_bias
    return Counter(schema.name for schema in nodes)


def inject_plugins(standard: onnx.ModelProto, spec: DecoderSpec) -> onnx.ModelProto:
    """The same decoder for a packed step of many sequences, made of plugin nodes alone."""
    model = ir.serde.deserialize_model(standard)
    model.opset_imports[schemas.DOMAIN] = schemas.VERSION
    paging = {
        name: ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([size]))
        for name, (dtype, size) in _PAGING_INPUTS.items()
    }
    model.graph.inputs.extend(paging.values())
    for rule in plugin_rules(paging):
        rule.apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    ClearMetadataAndDocStringPass()(model)
    _check_counts(model.graph, spec)
    _place_in_cache(model.graph, spec)
    return ir.serde.serialize_model(model)


def _check_counts(graph: ir.Graph, spec: DecoderSpec) -> None:
    found, expected = Counter(node.op_type for node in graph), expected_plugins(spec)
    if found != expected:
        raise MbuildError(
            f"plugin injection missed {dict(expected - found)} and left {dict(found - expected)}. "
            "This version of torch or onnxscript exports a graph that mbuild does not know"
        )


def _place_in_cache(graph: ir.Graph, spec: DecoderSpec) -> None:
    nodes = [node for node in graph if node.op_type == schemas.PAGED_WINDOW_ATTENTION.name]
    for node, layer, (group, slot) in zip(nodes, spec.layers, spec.groups.places, strict=True):
        if node.attributes["window"].as_int() != layer.window:
            raise MbuildError(f"plugin injection lost the window of {layer.window} in {node.name}")
        node.attributes["group"] = ir.AttrInt64("group", group)
        node.attributes["slot"] = ir.AttrInt64("slot", slot)
