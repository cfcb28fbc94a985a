"""Small helpers for reading and making the plugin graph's nodes with onnx_ir."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from mbuild_plugins.schema import Schema
from mbuild_plugins.schemas import DOMAIN


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """A plugin node has no optional input, so none of these is None."""
    return [value for value in node.inputs if value is not None]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def name_of(value: ir.Value) -> str:
    assert value.name is not None
    return value.name


def shape_of(value: ir.Value) -> list[Any]:
    """Each size is a number, or the name of a row axis."""
    assert value.shape is not None, f"{value.name} has no shape"
    return [size if isinstance(size, int) else size.value for size in value.shape]


def producer_of(value: ir.Value) -> ir.Node:
    producer = value.producer()
    assert producer is not None, f"{value.name} is an input of the graph"
    return producer


def plugin_node(
    schema: Schema,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    name: str | None = None,
    **attributes: int,
) -> ir.Node:
    return ir.node(schema.name, inputs, attributes, domain=DOMAIN, outputs=outputs, name=name)


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def remove_unused_inputs(graph: ir.Graph) -> None:
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
