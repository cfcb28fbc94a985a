"""Lets a module use a plugin op directly, so that no pattern has to find it in the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mbuild_plugins.schema import Schema
from mbuild_plugins.schemas import DOMAIN, VERSION


def as_single_node(
    schema: Schema, inputs: Sequence[Tensor], *, width: int, **attributes: float
) -> Tensor:
    """Exports the op as one node, whose output has `width` columns.

    Its rows are those of the op's first activation, or with none, those of its last step input.

    graph/functions.py gives the node its reference as an ONNX function, so ONNX Runtime can run it.
    """
    typed = {name: kind(attributes[name]) for name, kind in schema.attributes.items()}
    output = torch.onnx.ops.symbolic(
        f"{DOMAIN}::{schema.name}",
        inputs,
        dict(typed),
        dtype=torch.float32,
        shape=(inputs[0 if schema.activations else -1].shape[0], width),
        version=VERSION,
    )
    return output.to(inputs[0].device)  # torch puts it on the CPU, and modules are on "meta"
