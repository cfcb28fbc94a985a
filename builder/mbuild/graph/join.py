"""Connects the separately exported parts of a model into one graph."""

import copy

import onnx_ir as ir

from mbuild.graph.trace import Part


def join(parts: list[Part], name: str = "decoder") -> ir.Model:
    """A part's input is the value of the same name from an earlier part, or else a new input."""
    whole = ir.Graph([], [], nodes=[], name=name)
    known: dict[str | None, ir.Value] = {}
    for part in parts:
        # Renaming an initializer changes the proto behind it, which other parts share.
        model = ir.serde.deserialize_model(copy.deepcopy(part.model))
        graph = model.graph
        whole.opset_imports.update(graph.opset_imports)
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
    return ir.Model(whole, ir_version=model.ir_version, producer_name="mbuild")
