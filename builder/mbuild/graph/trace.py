"""Exports the decoder and the encoder to standard ONNX, with no weights and no GPU.

Both graphs compute in float32, with no cache and no custom op, and take each weight as models/
declares it. The decoder computes one sequence:

    tokens            int32   [tokens]              IMAGE_TOKEN + i takes row i of the next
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

import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor, nn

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
    """Export takes seconds a layer, so each kind of layer is exported once."""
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


def join(parts: list[Part], name: str = "decoder") -> onnx.ModelProto:
    whole = onnx.GraphProto(name=name)
    known: set[str] = set()
    for part in parts:
        graph = _renamed(part)
        whole.input.extend(value for value in graph.input if value.name not in known)
        known.update(value.name for value in (*graph.input, *graph.output))
        whole.node.extend(graph.node)
        whole.initializer.extend(graph.initializer)
        whole.value_info.extend(graph.value_info)
        (whole.output if part is parts[-1] else whole.value_info).extend(graph.output)
    first = parts[0].model
    return onnx.helper.make_model(
        whole, ir_version=first.ir_version, opset_imports=first.opset_import, producer_name="mbuild"
    )


def _part(name: str, model: onnx.ModelProto, renamed: dict[str, str]) -> Part:
    ends = (value.name for value in (*model.graph.input, *model.graph.output))
    return Part(name, model, {end: renamed.get(end, end) for end in ends})


def _renamed(part: Part) -> onnx.GraphProto:
    def rename(name: str) -> str:
        return name and part.names.get(name, f"{part.name}/{name}")

    graph = onnx.GraphProto()
    graph.CopyFrom(part.model.graph)
    for node in graph.node:
        node.name = f"{part.name}/{node.name}"
        node.input[:] = [rename(name) for name in node.input]
        node.output[:] = [rename(name) for name in node.output]
    for value in (*_values(graph), *graph.initializer):
        value.name = rename(value.name)
    return graph


def _values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.input, *graph.output, *graph.value_info)


def _rows(axis: str, *width: int) -> tuple[str, Tensor]:
    return axis, torch.empty(_EXAMPLE_ROWS[axis], *width, dtype=torch.float if width else torch.int)


class _WeightsAsInputs(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        names = [name for name, _ in module.named_buffers()]
        # A closure, so that the exporter does not take the module's buffers for constants.
        self.call: Callable[..., object] = lambda inputs, weights: torch.func.functional_call(
            module, dict(zip(names, weights, strict=True)), tuple(inputs)
        )

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> object:
        return self.call(inputs, weights)


def _export(
    module: nn.Module, inputs: dict[str, tuple[str, Tensor]], outputs: list[str], merged: int = 1
) -> onnx.ModelProto:
    """`merged` input rows make one output row."""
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
    model: onnx.ModelProto = program.model_proto

    graph = model.graph
    symbols = {
        value.type.tensor_type.shape.dim[0].dim_param: axis
        for value, (axis, _) in zip(graph.input, inputs.values(), strict=False)
    }
    if merged > 1:
        symbols[graph.output[0].type.tensor_type.shape.dim[0].dim_param] = SAMPLES
    for value in _values(graph):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in symbols:
                dim.dim_param = symbols[dim.dim_param]
    # The exporter's notes hold stack traces, with this machine's paths.
    for item in (*graph.node, *_values(graph), *graph.initializer):
        item.ClearField("metadata_props")
    return model
