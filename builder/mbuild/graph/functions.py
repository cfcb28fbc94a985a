"""Gives each op that was exported as a single node its reference, as an ONNX function body.

Each body costs an export, and only `verify` needs any.
"""

import hashlib
import warnings
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from mbuild.graph.nodes import attributes_of, inputs_of
from mbuild_plugins.dtypes import from_onnx, to_torch
from mbuild_plugins.schemas import DOMAIN, SCHEMAS

_EXAMPLE_ROWS = 7


def add_function_bodies(model: ir.Model) -> None:
    """A body is specialized to its node's shapes and attributes, so each is its own overload."""
    for node in model.graph:
        if node.domain != DOMAIN:
            continue
        signature = [(value.dtype, value.shape) for value in inputs_of(node)], attributes_of(node)
        node.overload = hashlib.sha256(repr(signature).encode()).hexdigest()[:12]
        if node.op_identifier() not in model.functions:
            with warnings.catch_warnings(action="ignore"):
                model.functions[node.op_identifier()] = _function(node, model.opset_imports[""])


class _Reference(nn.Module):
    def __init__(self, node: ir.Node) -> None:
        super().__init__()
        self.reference, self.attributes = SCHEMAS[node.op_type].reference, attributes_of(node)

    def forward(self, inputs: list[Tensor]) -> Any:
        assert self.reference is not None, "an op that is exported as one node needs a reference"
        return self.reference(*inputs, **self.attributes)


def _function(node: ir.Node, opset: int) -> ir.Function:
    examples, dynamic_axes = [], []
    for value in inputs_of(node):
        assert value.shape is not None
        assert value.dtype is not None
        sizes = [size if isinstance(size, int) else _EXAMPLE_ROWS for size in value.shape]
        examples.append(torch.empty(sizes, dtype=to_torch(from_onnx(value.dtype)), device="meta"))
        dynamic_axes.append({0: torch.export.Dim.DYNAMIC} if value.shape.is_dynamic(0) else None)
    program = torch.onnx.export(
        _Reference(node).eval(),
        (examples,),
        dynamic_shapes=(dynamic_axes,),
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    body = program.model.graph
    _inline_initializers(body)
    declared = [ir.Attr(name, each.type, None) for name, each in node.attributes.items()]
    return ir.Function(DOMAIN, node.op_type, node.overload, graph=body, attributes=declared)


def _inline_initializers(body: ir.Graph) -> None:
    """An ONNX function has no initializers, so each becomes a Constant node."""
    for name in list(body.initializers):
        initializer = body.initializers.pop(name)
        assert initializer.const_value is not None
        constant = ir.node("Constant", [], {"value": initializer.const_value})
        body.insert_before(body[0], constant)
        initializer.replace_all_uses_with(constant.outputs[0])
