"""Gives a layer that was exported in BF16 its own weight formats, without another export.

An export takes seconds, and the layers of a mixed-precision model may all differ.
"""

import onnx
import onnx_ir as ir
from torch import nn

from mbuild.graph.nodes import inputs_of, plugin_node, set_inputs, shape_of
from mbuild.models.linear import Gemm, Linear, holds_experts
from mbuild_plugins.dtypes import DTYPES, from_torch
from mbuild_plugins.schemas import DOMAIN, VERSION


def retype(in_bf16: onnx.ModelProto, layer: nn.Module) -> onnx.ModelProto:
    """Returns the model with a plugin node for each GEMM of `layer` that is not all BF16."""
    model = ir.serde.deserialize_model(in_bf16)
    model.opset_imports[DOMAIN] = VERSION
    inputs = {value.name: value for value in model.graph.inputs}
    for name, module in layer.named_modules():
        if not isinstance(module, Linear) or module.format_name == "bf16":
            continue
        replace = _replace_experts if holds_experts(name) else _replace_gemm
        replace(model.graph, inputs[f"{name}.weight"], name, module)
    return ir.serde.serialize_model(model)


def _add_inputs(graph: ir.Graph, name: str, module: Linear, gemm: Gemm) -> list[ir.Value]:
    tensors = [
        ir.val(f"{name}.{own}", ir.DataType(DTYPES[from_torch(each.dtype)].onnx), [*each.shape])
        for own, each in zip(gemm.tensor_names.values(), module.tensors_of(gemm), strict=True)
    ]
    graph.inputs.extend(tensors)
    return tensors


def _replace_experts(graph: ir.Graph, weight: ir.Value, name: str, module: Linear) -> None:
    """Puts the tensors of one of the node's two stacks in the place of its BF16 weight."""
    [node], [gemm] = weight.consumers(), module.gemms
    operands = inputs_of(node)
    place = operands.index(weight)
    operands[place : place + 1] = _add_inputs(graph, name, module, gemm)
    set_inputs(node, operands)
    node.op_type = gemm.format.experts.name
    for attribute, value in gemm.format.attributes.items():
        node.attributes[attribute] = ir.AttrInt64(attribute, value)
    graph.inputs.remove(weight)


def _replace_gemm(graph: ir.Graph, weight: ir.Value, name: str, module: Linear) -> None:
    [cast] = weight.consumers()
    [old] = cast.outputs[0].consumers()
    x, nodes = inputs_of(old)[0], list[ir.Node]()

    def activation(label: str, width: int) -> ir.Value:
        return ir.val(f"{name}/{label}", ir.DataType.FLOAT, [shape_of(x)[0], width])

    for n, gemm in enumerate(module.gemms):
        tensors = _add_inputs(graph, name, module, gemm)
        product = activation(f"product_{n}", sum(module.outputs[gemm.projections]))
        schema, attributes = gemm.format.gemm, gemm.format.attributes
        nodes.append(plugin_node(schema, [x, *tensors], [product], product.name, **attributes))
        if n:
            left = nodes[-2].outputs[0]
            joined = activation(f"joined_{n}", shape_of(left)[1] + shape_of(product)[1])
            nodes.append(
                ir.node("Concat", [left, product], {"axis": 1}, outputs=[joined], name=joined.name)
            )
    ir.convenience.replace_nodes_and_values(
        graph, old, [cast, old], nodes, old.outputs, nodes[-1].outputs
    )
    graph.inputs.remove(weight)
