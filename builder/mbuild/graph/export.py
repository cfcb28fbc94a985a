"""Exports one torch module to ONNX, with its weights as inputs and its row axes named."""

import logging
import warnings
from collections.abc import Callable

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from mbuild.graph.nodes import shape_of
from mbuild_plugins.schemas import SAMPLES, TOKENS

OPSET = 23
_EXAMPLE_ROWS = {TOKENS: 7, SAMPLES: 3}
ExampleInput = tuple[str, Tensor]
"""The name of an input's row axis, and a tensor of its type."""


def example_input(axis: str, width: int | None = None, merged: int = 1) -> ExampleInput:
    """Returns a float32 matrix, or with no width an int32 vector, whose rows are `axis`."""
    rows = _EXAMPLE_ROWS[axis] if merged == 1 else merged * _EXAMPLE_ROWS[SAMPLES]
    return axis, torch.empty(rows, width) if width else torch.empty(rows, dtype=torch.int)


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


def export_module(
    module: nn.Module, inputs: dict[str, ExampleInput], outputs: list[str], merged: int = 1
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
