"""Writes plugin nodes as standard ONNX ops, with the same types at their edges.

Matrix products are BF16. Norms, RoPE and activations compute in float32, as the kernels do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tape import Tape

from mbuild.graph.nodes import attributes_of, inputs_of, shape_of
from mbuild_plugins import schemas

Value = ir.Value


def expand(graph: ir.Graph, node: ir.Node) -> None:
    """Replaces a plugin node with standard nodes."""
    builder = _Builder()
    results = EXPANSIONS[node.op_type](builder, *inputs_of(node), **attributes_of(node))
    outputs = []
    for result, old in zip(results, node.outputs, strict=True):
        assert old.dtype is not None
        outputs.append(builder.op("Cast", result, to=int(old.dtype)))
    # This also gives the new outputs the names, types and shapes of the old ones.
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], builder.tape.nodes, node.outputs, outputs
    )


class _Builder:
    def __init__(self) -> None:
        self.tape = Tape()

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        return self.tape.op(kind, inputs, attributes)

    def constant(self, value: Any, dtype: Any = np.int64) -> Value:
        return self.op("Constant", value=ir.tensor(np.array(value, dtype)))

    def float32(self, x: Value) -> Value:
        return self.op("Cast", x, to=int(ir.DataType.FLOAT))

    def bf16(self, x: Value) -> Value:
        return self.op("Cast", x, to=int(ir.DataType.BFLOAT16))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, self.constant(shape))

    def slices(self, x: Value, axis: int, size: int, count: int) -> list[Value]:
        bounds = [[[i * size], [(i + 1) * size], [axis]] for i in range(count)]
        return [self.op("Slice", x, *map(self.constant, each)) for each in bounds]


def _width(x: Value) -> int:
    return int(shape_of(x)[-1])


def _embedding(g: _Builder, table: Value, tokens: Value) -> list[Value]:
    return [g.op("Gather", table, tokens)]


def _embedding_with_images(g: _Builder, images: Value, table: Value, tokens: Value) -> list[Value]:
    first, zero = g.constant(schemas.IMAGE_TOKEN, np.int32), g.constant(0, np.int32)
    in_text = g.op("Less", tokens, first)
    text = g.float32(g.op("Gather", table, g.op("Where", in_text, tokens, zero)))
    image = g.op("Gather", images, g.op("Where", in_text, zero, g.op("Sub", tokens, first)))
    return [g.op("Where", g.reshape(in_text, -1, 1), text, image)]


def _cos_and_sin(g: _Builder, angles: Value) -> Value:
    return g.op("Concat", g.op("Cos", angles), g.op("Sin", angles), axis=1)


def _rotary_table(
    g: _Builder, frequencies: Value, positions: Value, amplitude: float
) -> list[Value]:
    angles = g.op("Mul", g.reshape(g.float32(positions), -1, 1), frequencies)
    return [g.op("Mul", _cos_and_sin(g, angles), g.constant(amplitude, np.float32))]


def _grid_rotary_table(g: _Builder, coordinates: Value, frequencies: Value) -> list[Value]:
    angles = g.op("Mul", g.reshape(coordinates, -1, 2, 1), g.reshape(frequencies, 2, -1))
    return [_cos_and_sin(g, g.reshape(angles, -1, _width(frequencies)))]


def _normalized(g: _Builder, x: Value, weight: Value, epsilon: float) -> Value:
    # The norm is spelled out, since RMSNormalization wants its weight as a constant.
    squares = g.op("ReduceMean", g.op("Mul", x, x), g.constant([1]))
    root = g.op("Sqrt", g.op("Add", squares, g.constant(epsilon, np.float32)))
    return g.op("Mul", g.op("Div", x, root), weight)


def _add_rms_norm(
    g: _Builder, residual: Value, x: Value, weight: Value, epsilon: float
) -> list[Value]:
    total = g.op("Add", residual, g.float32(x))
    return [_normalized(g, total, weight, epsilon), total]


def _activate(activation: str, g: _Builder, x: Value) -> list[Value]:
    x = g.float32(x)
    if activation == "silu":
        return [g.op("Mul", x, g.op("Sigmoid", x))]
    return [g.op("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")]


def _glu(activation: str, g: _Builder, gate_up: Value) -> list[Value]:
    gate, up = g.slices(g.float32(gate_up), 1, _width(gate_up) // 2, 2)
    return [g.op("Mul", *_activate(activation, g, gate), up)]


def _image_attention(
    g: _Builder, qkv: Value, rotary: Value, _offsets: Value, heads: int
) -> list[Value]:
    """Attends within one image, since a plan is given only one at a time."""
    dim = _width(rotary)
    cos, sin = g.slices(rotary, 1, dim // 2, 2)
    by_head = g.op("Transpose", g.reshape(qkv, 1, -1, 3 * heads, dim), perm=[0, 2, 1, 3])
    q, k, v = g.slices(by_head, 1, heads, 3)

    def rotated(x: Value) -> Value:
        low, high = g.slices(g.float32(x), 3, dim // 2, 2)
        first = g.op("Sub", g.op("Mul", low, cos), g.op("Mul", high, sin))
        second = g.op("Add", g.op("Mul", high, cos), g.op("Mul", low, sin))
        return g.bf16(g.op("Concat", first, second, axis=3))

    attended = g.op("Attention", rotated(q), rotated(k), v)
    return [g.reshape(g.op("Transpose", attended, perm=[0, 2, 1, 3]), -1, heads * dim)]


EXPANSIONS: dict[str, Callable[..., list[Value]]] = {
    schemas.EMBEDDING.name: _embedding,
    schemas.GATHER_ROWS.name: _embedding,
    schemas.EMBEDDING_WITH_IMAGES.name: _embedding_with_images,
    schemas.ROTARY_TABLE.name: _rotary_table,
    schemas.GRID_ROTARY_TABLE.name: _grid_rotary_table,
    schemas.RMS_NORM.name: lambda g, x, weight, epsilon: [
        _normalized(g, g.float32(x), weight, epsilon)
    ],
    schemas.ADD_RMS_NORM.name: _add_rms_norm,
    schemas.BF16_GEMM.name: lambda g, x, weight: [g.op("Gemm", g.bf16(x), weight, transB=1)],
    schemas.BIAS_ADD.name: lambda g, x, bias: [g.op("Add", g.float32(x), bias)],
    schemas.CONCAT.name: lambda g, left, right: [g.op("Concat", left, right, axis=1)],
    schemas.RESIDUAL_ADD.name: lambda g, residual, x: [
        g.op("Add", g.float32(residual), g.float32(x))
    ],
    **{op.name: partial(_glu, name) for name, op in schemas.GLUS.items()},
    **{op.name: partial(_activate, name) for name, op in schemas.ACTIVATIONS.items()},
    schemas.MERGE_PATCHES.name: lambda g, x, patches: [g.reshape(x, -1, patches * _width(x))],
    schemas.IMAGE_ATTENTION.name: _image_attention,
}
