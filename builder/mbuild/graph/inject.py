"""Applies the rules, and accounts for every node against the spec."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from onnxscript.rewriter.pattern import RewriteRule

from mbuild.graph.patterns import decoder_rules, encoder_rules
from mbuild_plugins import schemas
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec, VisionSpec

_GEMMS = {
    "bf16": schemas.BF16_GEMM,
    "fp8": schemas.FP8_GEMM,
    "fp8_static": schemas.FP8_STATIC_GEMM,
}

_StepInputs = dict[str, tuple[ir.DataType, int | str]]
_PACKING_INPUTS: _StepInputs = {"image_offsets": (ir.DataType.INT32, "image_bounds")}
_PAGING_INPUTS: _StepInputs = {
    "sequence_offsets": (ir.DataType.INT32, "sequence_bounds"),
    "table_offsets": (ir.DataType.INT32, "tables"),
    "page_table": (ir.DataType.INT32, "listed_pages"),
    "kv_pool": (ir.DataType.INT64, 1),
}


def expected_plugins(spec: DecoderSpec) -> Counter[str]:
    nodes = [schemas.EMBEDDING_WITH_IMAGES if spec.vision else schemas.EMBEDDING]
    nodes += [schemas.ROTARY_TABLE, schemas.RMS_NORM, schemas.GATHER_ROWS, schemas.BF16_GEMM]
    for layer in spec.layers:
        nodes += [schemas.PAGED_WINDOW_ATTENTION, schemas.SWIGLU, *[schemas.ADD_RMS_NORM] * 2]
        nodes += [_GEMMS[kind] for kind in (layer.qkv, layer.out, layer.gate_up, layer.down)]
        nodes += [schemas.BIAS_ADD] * spec.qkv_bias
    return Counter(schema.name for schema in nodes)


def expected_encoder_plugins(vision: VisionSpec) -> Counter[str]:
    layer = [schemas.IMAGE_ATTENTION, schemas.SWIGLU, *[schemas.ADD_RMS_NORM] * 2]
    nodes = [schemas.GRID_ROTARY_TABLE, *[schemas.RMS_NORM] * 2, *layer * vision.layers]
    if vision.projector_norm_epsilon is None:
        nodes[-1] = schemas.RESIDUAL_ADD
    nodes += [schemas.BF16_GEMM] * (3 + 4 * vision.layers + vision.merger)
    nodes += [schemas.MERGE_PATCHES] * (vision.merge_size > 1)
    nodes += [schemas.GELU, *[schemas.BIAS_ADD] * 2 * vision.projector_bias]
    return Counter(schema.name for schema in nodes)


def inject_plugins(standard: onnx.ModelProto, spec: DecoderSpec) -> onnx.ModelProto:
    """The same decoder for a packed step of many sequences, made of plugin nodes alone."""
    model = _rewritten(standard, _PAGING_INPUTS, decoder_rules)
    _check_counts(model.graph, expected_plugins(spec))
    _place_in_cache(model.graph, spec)
    return ir.serde.serialize_model(model)


def inject_encoder_plugins(standard: onnx.ModelProto, vision: VisionSpec) -> onnx.ModelProto:
    """The same encoder for several images end to end."""
    model = _rewritten(
        standard, _PACKING_INPUTS, partial(encoder_rules, patches=vision.cell_patches)
    )
    _check_counts(model.graph, expected_encoder_plugins(vision))
    return ir.serde.serialize_model(model)


def _rewritten(
    standard: onnx.ModelProto,
    added: _StepInputs,
    rules: Callable[[dict[str, ir.Value]], list[RewriteRule]],
) -> ir.Model:
    model = ir.serde.deserialize_model(standard)
    model.opset_imports[schemas.DOMAIN] = schemas.VERSION
    step = {
        name: ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([size]))
        for name, (dtype, size) in added.items()
    }
    model.graph.inputs.extend(step.values())
    for rule in rules(step):
        rule.apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    ClearMetadataAndDocStringPass()(model)
    return model


def _check_counts(graph: ir.Graph, expected: Counter[str]) -> None:
    found = Counter(node.op_type for node in graph)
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
