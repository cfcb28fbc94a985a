"""Writes plugin nodes as standard ONNX ops, with the same types at their edges.

Matrix products are BF16. Norms, RoPE and activations compute in float32, as the kernels do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from mbuild_plugins import schemas

_BF16, _FLOAT = TensorProto.BFLOAT16, TensorProto.FLOAT


class StandardOps:
    def __init__(self, graph: onnx.GraphProto) -> None:
        values = (*graph.input, *graph.value_info, *graph.output)
        self._types = {value.name: value.type.tensor_type for value in values}
        self.nodes: list[onnx.NodeProto] = []

    def expand(self, node: onnx.NodeProto) -> None:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        results = _EXPANSIONS[node.op_type](self, *node.input, **attributes)
        for result, name in zip(results, node.output, strict=True):
            dtype = self._types[name].elem_type
            self.nodes.append(onnx.helper.make_node("Cast", [result], [name], name, to=dtype))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}.{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def wide(self, x: str) -> str:
        return self.op("Cast", x, to=_FLOAT)

    def narrow(self, x: str) -> str:
        return self.op("Cast", x, to=_BF16)

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape))

    def slices(self, x: str, axis: int, size: int, count: int) -> list[str]:
        bounds = [[[i * size], [(i + 1) * size], [axis]] for i in range(count)]
        return [self.op("Slice", x, *map(self.constant, each)) for each in bounds]

    def width(self, x: str) -> int:
        return int(self._types[x].shape.dim[-1].dim_value)


def _embedding(g: StandardOps, table: str, tokens: str) -> list[str]:
    return [g.op("Gather", table, tokens)]


def _embedding_with_images(g: StandardOps, images: str, table: str, tokens: str) -> list[str]:
    first, zero = g.constant(schemas.IMAGE_TOKEN, np.int32), g.constant(0, np.int32)
    in_text = g.op("Less", tokens, first)
    text = g.wide(g.op("Gather", table, g.op("Where", in_text, tokens, zero)))
    image = g.op("Gather", images, g.op("Where", in_text, zero, g.op("Sub", tokens, first)))
    return [g.op("Where", g.reshape(in_text, -1, 1), text, image)]


def _cos_and_sin(g: StandardOps, angles: str) -> str:
    return g.op("Concat", g.op("Cos", angles), g.op("Sin", angles), axis=1)


def _rotary_table(g: StandardOps, frequencies: str, positions: str, amplitude: float) -> list[str]:
    angles = g.op("Mul", g.reshape(g.wide(positions), -1, 1), frequencies)
    return [g.op("Mul", _cos_and_sin(g, angles), g.constant(amplitude, np.float32))]


def _grid_rotary_table(g: StandardOps, coordinates: str, frequencies: str) -> list[str]:
    angles = g.op("Mul", g.reshape(coordinates, -1, 2, 1), g.reshape(frequencies, 2, -1))
    return [_cos_and_sin(g, g.reshape(angles, -1, g.width(frequencies)))]


def _normalized(g: StandardOps, x: str, weight: str, epsilon: float) -> str:
    # Spelled out, since RMSNormalization wants its weight as a constant.
    squares = g.op("ReduceMean", g.op("Mul", x, x), g.constant([1]))
    root = g.op("Sqrt", g.op("Add", squares, g.constant(epsilon, np.float32)))
    return g.op("Mul", g.op("Div", x, root), weight)


def _add_rms_norm(g: StandardOps, residual: str, x: str, weight: str, epsilon: float) -> list[str]:
    total = g.op("Add", residual, g.wide(x))
    return [_normalized(g, total, weight, epsilon), total]


def _swiglu(g: StandardOps, gate_up: str) -> list[str]:
    gate, up = g.slices(g.wide(gate_up), 1, g.width(gate_up) // 2, 2)
    return [g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)]


def _image_attention(g: StandardOps, qkv: str, rotary: str, _offsets: str, heads: int) -> list[str]:
    """For one image."""
    dim = g.width(rotary)
    cos, sin = g.slices(rotary, 1, dim // 2, 2)
    by_head = g.op("Transpose", g.reshape(qkv, 1, -1, 3 * heads, dim), perm=[0, 2, 1, 3])
    q, k, v = g.slices(by_head, 1, heads, 3)

    def rotated(x: str) -> str:
        low, high = g.slices(g.wide(x), 3, dim // 2, 2)
        first = g.op("Sub", g.op("Mul", low, cos), g.op("Mul", high, sin))
        second = g.op("Add", g.op("Mul", high, cos), g.op("Mul", low, sin))
        return g.narrow(g.op("Concat", first, second, axis=3))

    attended = g.op("Attention", rotated(q), rotated(k), v)
    return [g.reshape(g.op("Transpose", attended, perm=[0, 2, 1, 3]), -1, heads * dim)]


_BY_SCHEMA: list[tuple[schemas.Schema, Callable[..., list[str]]]] = [
    (schemas.EMBEDDING, _embedding),
    (schemas.GATHER_ROWS, _embedding),
    (schemas.EMBEDDING_WITH_IMAGES, _embedding_with_images),
    (schemas.ROTARY_TABLE, _rotary_table),
    (schemas.GRID_ROTARY_TABLE, _grid_rotary_table),
    (schemas.RMS_NORM, lambda g, x, weight, epsilon: [_normalized(g, g.wide(x), weight, epsilon)]),
    (schemas.ADD_RMS_NORM, _add_rms_norm),
    (schemas.BF16_GEMM, lambda g, x, weight: [g.op("Gemm", g.narrow(x), weight, transB=1)]),
    (schemas.BIAS_ADD, lambda g, x, bias: [g.op("Add", g.wide(x), bias)]),
    (schemas.RESIDUAL_ADD, lambda g, residual, x: [g.op("Add", residual, g.wide(x))]),
    (schemas.SWIGLU, _swiglu),
    (schemas.GELU, lambda g, x: [g.op("Gelu", g.wide(x))]),
    (schemas.MERGE_PATCHES, lambda g, x, patches: [g.reshape(x, -1, patches * g.width(x))]),
    (schemas.IMAGE_ATTENTION, _image_attention),
]
_EXPANSIONS = {schema.name: expansion for schema, expansion in _BY_SCHEMA}
