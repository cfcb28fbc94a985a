"""Exports the decoder and the encoder to standard ONNX, with no weights and no GPU.

Both graphs compute in float32, with no cache, and take each weight as models/ declares it. Any op
that is not standard has an ONNX function body. The decoder computes one sequence:

    tokens            int32   [tokens]              IMAGE_TOKEN + i takes image embedding i
    image_embeddings  float32 [tokens, hidden]      only where there is an encoder
    positions         int32   [tokens]
    sample_rows       int32   [samples]             the rows whose logits are wanted
 -> logits            float32 [samples, vocabulary]

The encoder computes one image, whose patches come cell by cell:

    pixels            float32 [patches, 3 * patch_size ** 2]   by channel, then row, then column
    coordinates       float32 [patches, 2]                     each patch's row and column
 -> embeddings        float32 [cells, the decoder's hidden]

The residual stream is named `hidden.N` where it enters layer N, and once more after the last.
"""

import copy
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from mbuild.graph.functions import add_function_bodies
from mbuild.graph.nodes import shape_of
from mbuild.models.decoder import Head, Layer, Stem
from mbuild.models.encoder import PREFIX, PatchStem, Projector, tower_layer
from mbuild_plugins.schemas import SAMPLES, TOKENS
from mbuild_runtime.format.spec import DecoderSpec, VisionSpec

OPSET = 23
_EXAMPLE_ROWS = {TOKENS: 7, SAMPLES: 3}


def hidden_name(layer: int) -> str:
    return f"hidden.{layer}"


@dataclass(frozen=True)
class Part:
    """One use of an exported module. It runs alone, and the parts in order are the model."""

    name: str
    model: onnx.ModelProto
    names: dict[str, str]
    """The whole graph's names for the model's inputs and outputs."""


def trace_parts(spec: DecoderSpec) -> list[Part]:
    """Traces the decoder. An export takes seconds, so each kind of layer is exported only once."""
    with torch.device("meta"):
        stem, head = Stem(spec), Head(spec)
        kinds = {kind: Layer(spec, kind) for kind in spec.layers}
        tokens, positions = _rows(TOKENS), _rows(TOKENS)
        hidden, rotary = _rows(TOKENS, spec.hidden_size), _rows(TOKENS, spec.head_dim)
        sample_rows = _rows(SAMPLES)

    images = {"image_embeddings": hidden} if spec.vision else {}
    model = _export(
        stem, {"tokens": tokens, "positions": positions, **images}, ["output", "rotary"]
    )
    parts = [_part("stem", model, {"output": hidden_name(0)})]

    inputs = {"hidden": hidden, "rotary": rotary, "positions": positions}
    models = {kind: _export(layer, inputs, ["output"]) for kind, layer in kinds.items()}
    for n, kind in enumerate(spec.layers):
        parts.append(_layer_part(n, models[kind], _prefixed(f"layers.{n}.", kinds[kind])))

    model = _export(head, {"hidden": hidden, "sample_rows": sample_rows}, ["logits"])
    tied = {"head.weight": "embedding.weight"} if spec.tied_head else {}
    return [*parts, _part("head", model, {"hidden": hidden_name(len(spec.layers)), **tied})]


def trace_encoder_parts(vision: VisionSpec, outputs: int) -> list[Part]:
    with torch.device("meta"):
        stem, layer, projector = PatchStem(vision), tower_layer(vision), Projector(vision, outputs)
        pixels, coordinates = _rows(TOKENS, vision.patch_values), _rows(TOKENS, 2)
        hidden, rotary = _rows(TOKENS, vision.hidden_size), _rows(TOKENS, vision.head_dim)
        cells = (
            TOKENS,
            torch.empty(vision.cell_patches * _EXAMPLE_ROWS[SAMPLES], vision.hidden_size),
        )

    model = _export(stem, {"pixels": pixels, "coordinates": coordinates}, ["output", "rotary"])
    parts = [_part("stem", model, _prefixed(PREFIX, stem) | {"output": hidden_name(0)})]
    model = _export(layer, {"hidden": hidden, "rotary": rotary}, ["output"])
    for n in range(vision.layers):
        parts.append(_layer_part(n, model, _prefixed(f"{PREFIX}layers.{n}.", layer)))
    model = _export(projector, {"hidden": cells}, ["embeddings"], vision.cell_patches)
    names = _prefixed(PREFIX, projector) | {"hidden": hidden_name(vision.layers)}
    return [*parts, _part("projector", model, names)]


def _prefixed(prefix: str, module: nn.Module) -> dict[str, str]:
    return {name: prefix + name for name, _ in module.named_buffers()}


def _layer_part(n: int, model: onnx.ModelProto, weights: dict[str, str]) -> Part:
    ends = {"hidden": hidden_name(n), "output": hidden_name(n + 1)}
    return _part(f"layers.{n}", model, weights | ends)


def join(parts: list[Part], name: str = "decoder") -> ir.Model:
    """Connects the parts into one graph."""
    whole = ir.Graph([], [], nodes=[], name=name)
    functions, known = {}, dict[str | None, ir.Value]()
    for part in parts:
        # Renaming an initializer changes the proto behind it, which other parts share.
        model = ir.serde.deserialize_model(copy.deepcopy(part.model))
        graph = model.graph
        whole.opset_imports.update(graph.opset_imports)
        functions.update(model.functions)
        nodes, inputs, outputs = list(graph), list(graph.inputs), list(graph.outputs)
        initializers = list(graph.initializers.values())
        for collection in (graph.inputs, graph.outputs, graph.initializers):
            collection.clear()
        graph.remove(nodes)

        for node in nodes:
            node.name = f"{part.name}/{node.name}"
        for value in (*inputs, *initializers, *(out for node in nodes for out in node.outputs)):
            if value.name:  # an optional output that is not used has no name
                value.name = part.names.get(value.name, f"{part.name}/{value.name}")
        for value in inputs:
            if value.name in known:
                value.replace_all_uses_with(known[value.name])
            else:
                whole.inputs.append(known.setdefault(value.name, value))
        for value in initializers:
            whole.register_initializer(value)
        whole.extend(nodes)
        known |= {value.name: value for value in outputs}
    whole.outputs.extend(outputs)
    return ir.Model(
        whole,
        ir_version=model.ir_version,
        producer_name="mbuild",
        functions=list(functions.values()),
    )


def _part(name: str, model: onnx.ModelProto, renamed: dict[str, str]) -> Part:
    ends = (value.name for value in (*model.graph.input, *model.graph.output))
    return Part(name, model, {end: renamed.get(end, end) for end in ends})


def _rows(axis: str, *width: int) -> tuple[str, Tensor]:
    return axis, torch.empty(_EXAMPLE_ROWS[axis], *width, dtype=torch.float if width else torch.int)


class _WeightsAsInputs(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        names = [name for name, _ in module.named_buffers()]
        # This is a closure so that the exporter does not take the module's buffers for constants.
        self.call: Callable[..., object] = lambda inputs, weights: torch.func.functional_call(
            module, dict(zip(names, weights, strict=True)), tuple(inputs)
        )

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> object:
        return self.call(inputs, weights)


def _export(
    module: nn.Module, inputs: dict[str, tuple[str, Tensor]], outputs: list[str], merged: int = 1
) -> onnx.ModelProto:
    """Exports a module with its weights as inputs. `merged` input rows make one output row."""
    weights = dict(module.named_buffers())
    axes = {axis: torch.export.Dim(axis) for axis in _EXAMPLE_ROWS}
    if merged > 1:
        axes[TOKENS] = merged * axes[SAMPLES]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports torchvision's absence
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _WeightsAsInputs(module).eval(),
            ([example for _, example in inputs.values()], list(weights.values())),
            input_names=[*inputs, *weights],
            output_names=outputs,
            dynamic_shapes=(
                [{0: axes[axis]} for axis, _ in inputs.values()],
                [None] * len(weights),
            ),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        model = program.model
        add_function_bodies(model)
    _name_row_axes(model.graph, [axis for axis, _ in inputs.values()], merged)
    # The exporter's metadata holds stack traces, with this machine's paths.
    ClearMetadataAndDocStringPass()(model)
    for value in _values(model.graph):
        value.metadata_props.clear()
    return ir.serde.serialize_model(model)


def _name_row_axes(graph: ir.Graph, input_axes: list[str], merged: int) -> None:
    """Replaces the exporter's symbols for the row axes with our names for them."""
    names = {shape_of(v)[0]: axis for v, axis in zip(graph.inputs, input_axes, strict=False)}
    if merged > 1:
        names[shape_of(graph.outputs[0])[0]] = SAMPLES
    for value in _values(graph):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(size, size) for size in shape_of(value)])


def _values(graph: ir.Graph) -> list[ir.Value]:
    written = (value for node in graph for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *written]
