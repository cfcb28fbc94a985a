"""Exports the decoder to standard ONNX, with no weights and no GPU.

The graph computes one sequence, in float32, with no cache and no custom op:

    tokens       int32   [tokens]
    positions    int32   [tokens]
    sample_rows  int32   [samples]           the rows whose logits are wanted
    each weight  as models/decoder.py declares it
 -> logits       float32 [samples, vocabulary]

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
from mbuild_plugins.schemas import SAMPLES, TOKENS
from mbuild_runtime.folder.spec import DecoderSpec

OPSET = 23
_EXAMPLE_ROWS = {TOKENS: 7, SAMPLES: 3}


def hidden_name(layer: int) -> str:
    return f"hidden.{layer}"


@dataclass(frozen=True)
class Part:
    """One use of an exported module. It runs alone, and the parts in order are the decoder."""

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

    model = _export(stem, {"tokens": tokens, "positions": positions}, ["output", "rotary"])
    parts = [_part("stem", model, {"output": hidden_name(0)})]

    inputs = {"hidden": hidden, "rotary": rotary, "positions": positions}
    models = {kind: _export(layer, inputs, ["output"]) for kind, layer in kinds.items()}
    for n, kind in enumerate(spec.layers):
        names = {name: f"layers.{n}.{name}" for name, _ in kinds[kind].named_buffers()}
        names |= {"hidden": hidden_name(n), "output": hidden_name(n + 1)}
        parts.append(_part(f"layers.{n}", models[kind], names))

    model = _export(head, {"hidden": hidden, "sample_rows": sample_rows}, ["logits"])
    tied = {"head.weight": "embedding.weight"} if spec.tied_head else {}
    return [*parts, _part("head", model, {"hidden": hidden_name(len(spec.layers)), **tied})]


def join(parts: list[Part]) -> onnx.ModelProto:
    whole = onnx.GraphProto(name="decoder")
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
    module: nn.Module, inputs: dict[str, tuple[str, Tensor]], outputs: list[str]
) -> onnx.ModelProto:
    weights = dict(module.named_buffers())
    axes = {axis: torch.export.Dim(axis) for axis in _EXAMPLE_ROWS}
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
    for value in _values(graph):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in symbols:
                dim.dim_param = symbols[dim.dim_param]
    # The exporter's notes hold stack traces, with this machine's paths.
    for item in (*graph.node, *_values(graph), *graph.initializer):
        item.ClearField("metadata_props")
    return model
