"""Rewrites the standard graph into plugin nodes, and checks the result against the model's spec."""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass
from onnxscript.rewriter.pattern import RewriteRule

from mbuild.graph.nodes import inputs_of, set_inputs
from mbuild.graph.patterns import decoder_rules, encoder_rules
from mbuild.models.linear import gemms_of, holds_experts
from mbuild_plugins import schemas
from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.schema import Schema
from mbuild_plugins.step_inputs import STEP_INPUTS, StepInput
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.spec import DecoderSpec, LayerSpec, VisionSpec

_ENCODER_INPUTS = {"image_offsets": StepInput("I32", "image_bounds", from_scheduler=False)}
# The key is whether the table is int8, and whether the model takes images.
_EMBEDDINGS = {
    (False, False): schemas.EMBEDDING,
    (False, True): schemas.EMBEDDING_WITH_IMAGES,
    (True, False): schemas.INT8_EMBEDDING,
    (True, True): schemas.INT8_EMBEDDING_WITH_IMAGES,
}


def expected_plugins(spec: DecoderSpec) -> Counter[str]:
    """Counts the decoder's GEMMs, and the other nodes that the patterns must find in it."""
    nodes = [_EMBEDDINGS[spec.embedding_format != "bf16", spec.vision is not None]]
    nodes += [schemas.ROTARY_TABLE, schemas.RMS_NORM, schemas.GATHER_ROWS]
    nodes.append(WEIGHT_FORMATS[spec.head_format].gemm)
    for layer in spec.layers:
        nodes += _layer_plugins(spec, layer)
    return Counter(schema.name for schema in nodes)


def _layer_plugins(spec: DecoderSpec, layer: LayerSpec) -> list[Schema]:
    nodes = [schemas.ADD_RMS_NORM] * 2
    if spec.latent:
        nodes += [schemas.PAGED_LATENT_ATTENTION, schemas.RMS_NORM]
    else:
        nodes.append(schemas.PAGED_WINDOW_ATTENTION)
    if layer.experts_down:
        nodes += [schemas.BF16_GEMM, WEIGHT_FORMATS[layer.experts_down].experts]
    if layer.down or layer.shared_down:
        nodes.append(schemas.GLUS[spec.activation])
    if layer.shared_down:
        nodes.append(schemas.RESIDUAL_ADD)
    for name, stacked in layer.weight_formats.items():
        if not holds_experts(name):
            gemms = [gemm.format.gemm for gemm in gemms_of(stacked, projections=1)]
            nodes += [*gemms, *[schemas.CONCAT] * (len(gemms) - 1)]
    if spec.qkv_bias:
        nodes.append(schemas.BIAS_ADD)
    return nodes


def expected_encoder_plugins(vision: VisionSpec) -> Counter[str]:
    """Counts the nodes that the patterns must find in the image encoder."""
    stem = [schemas.BF16_GEMM, schemas.RMS_NORM, schemas.GRID_ROTARY_TABLE]
    layer = [schemas.IMAGE_ATTENTION, schemas.GLUS[vision.activation], *[schemas.BF16_GEMM] * 4]
    # Each norm but the first is fused with the residual addition before it.
    norms = [schemas.RMS_NORM, *[schemas.ADD_RMS_NORM] * (2 * vision.layers - 1)]
    has_norm = vision.projector_norm_epsilon is not None
    projector = [schemas.ADD_RMS_NORM if has_norm else schemas.RESIDUAL_ADD]
    projector += [schemas.ACTIVATIONS[vision.projector_activation], *[schemas.BF16_GEMM] * 2]
    if vision.merger:
        projector.append(schemas.BF16_GEMM)
    if vision.merge_size > 1:
        projector.append(schemas.MERGE_PATCHES)
    if vision.projector_bias:
        projector += [schemas.BIAS_ADD] * 2
    nodes = [*stem, *layer * vision.layers, *norms, *projector]
    return Counter(schema.name for schema in nodes)


def inject_plugins(standard: ir.Model, spec: DecoderSpec) -> ir.Model:
    """Returns the decoder for a packed step of many sequences, made of plugin nodes alone."""
    model = standard.clone()
    step = _add_inputs(model.graph, STEP_INPUTS)
    _page_latent_attention(model.graph, step)
    _apply(model, decoder_rules(step), expected_plugins(spec))
    _assign_cache_slots(model.graph, spec)
    return model


def inject_encoder_plugins(standard: ir.Model, vision: VisionSpec) -> ir.Model:
    """Returns the encoder for several images packed end to end, made of plugin nodes alone."""
    model = standard.clone()
    rules = encoder_rules(_add_inputs(model.graph, _ENCODER_INPUTS), vision.cell_patches)
    _apply(model, rules, expected_encoder_plugins(vision))
    return model


def _add_inputs(graph: ir.Graph, inputs: dict[str, StepInput]) -> dict[str, ir.Value]:
    """Adds those that the graph lacks, and returns them by name."""
    present = {value.name for value in graph.inputs}
    added = {
        name: ir.val(name, ir.DataType(DTYPES[each.dtype].onnx), [each.length])
        for name, each in inputs.items()
        if name not in present
    }
    graph.inputs.extend(added.values())
    return added


def _page_latent_attention(graph: ir.Graph, step: dict[str, ir.Value]) -> None:
    paged = schemas.PAGED_LATENT_ATTENTION
    for node in graph:
        if node.op_type == schemas.LATENT_ATTENTION.name:
            node.op_type, present = paged.name, inputs_of(node)
            set_inputs(node, [*present, *(step[name] for name in paged.inputs[len(present) :])])


def _apply(model: ir.Model, rules: list[RewriteRule], expected: Counter[str]) -> None:
    exported = [node for node in model.graph if node.domain == schemas.DOMAIN]
    expected = expected | Counter(node.op_type for node in exported)

    model.opset_imports[schemas.DOMAIN] = schemas.VERSION
    for rule in rules:
        rule.apply_to_model(model)
    RemoveUnusedNodesPass()(model)
    ClearMetadataAndDocStringPass()(model)

    # Standard ONNX has a Concat too, which must not pass for the plugin.
    found = Counter(
        node.op_type if node.domain == schemas.DOMAIN else f"onnx::{node.op_type}"
        for node in model.graph
    )
    if found != expected:
        raise MbuildError(
            f"plugin injection missed {dict(expected - found)} and left {dict(found - expected)}. "
            "This version of torch or onnxscript exports a graph that mbuild does not know"
        )


def _assign_cache_slots(graph: ir.Graph, spec: DecoderSpec) -> None:
    nodes = [node for node in graph if node.op_type in schemas.PAGED_ATTENTIONS]
    for node, layer, (group, slot) in zip(nodes, spec.layers, spec.groups.places, strict=True):
        if node.attributes.get_int("window", 0) != layer.window:
            raise MbuildError(f"plugin injection lost the window of {layer.window} in {node.name}")
        node.attributes["group"] = ir.AttrInt64("group", group)
        node.attributes["slot"] = ir.AttrInt64("slot", slot)
