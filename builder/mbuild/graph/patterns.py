"""The patterns of standard ops that become plugin nodes. They match structure, never names.

onnxscript passes a pattern's variables to its check and its rewrite by keyword.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from mbuild_plugins import schemas
from mbuild_plugins.schema import Schema
from mbuild_plugins.weight_formats.fp8 import FP8_MAX, MIN_SCALE

Op = Any  # onnxscript's builder, of patterns or of nodes
Value = Any  # a value's pattern, or the value that it matched

_FLOAT = int(ir.DataType.FLOAT)
_ACTIVATIONS: dict[str, Callable[[Op, Value], Value]] = {
    "silu": lambda op, x: op.Mul(x, op.Sigmoid(x)),
    "gelu": lambda op, x: op.Gelu(x, approximate="none"),
    "gelu_tanh": lambda op, x: op.Gelu(x, approximate="tanh"),
}


def decoder_rules(step: Mapping[str, ir.Value]) -> list[pattern.RewriteRule]:
    """Returns the rules in order: a pattern comes before those that match a piece of it."""
    attention = [
        _Attention.rule(step, windowed=windowed, scaled=scaled)  # type: ignore[no-untyped-call]
        for windowed, scaled in itertools.product((True, False), repeat=2)
    ]
    return [
        *attention,
        _rule(schemas.EMBEDDING_WITH_IMAGES, _embedding_with_images),
        _rule(schemas.EMBEDDING, _embedding),
        _rule(schemas.ROTARY_TABLE, _amplified_rotary_table),
        _rule(schemas.ROTARY_TABLE, _rotary_table, amplitude=1.0),
        _rule(schemas.FP8_STATIC_GEMM, _fp8_static_gemm),
        _rule(schemas.FP8_GEMM, _fp8_gemm),
        *_block_rules(),
        _rule(schemas.CONCAT, lambda op, left, right: op.Concat(left, right, axis=1)),
        _rule(schemas.GATHER_ROWS, _gather_rows),
    ]


def encoder_rules(step: Mapping[str, ir.Value], patches: int) -> list[pattern.RewriteRule]:
    return [
        _Attention.rule(step, causal=False),  # type: ignore[no-untyped-call]
        _rule(schemas.GRID_ROTARY_TABLE, _grid_rotary_table),
        *_block_rules(),
        _rule(schemas.MERGE_PATCHES, lambda op, x, shape: op.Reshape(x, shape), patches=patches),
        *(_rule(schema, _ACTIVATIONS[name]) for name, schema in schemas.ACTIVATIONS.items()),
    ]


def _block_rules() -> list[pattern.RewriteRule]:
    return [
        _rule(schemas.BF16_GEMM, _gemm, lambda weight, **_: weight.dtype == ir.DataType.BFLOAT16),
        _rule(schemas.ADD_RMS_NORM, _add_rms_norm),
        _rule(schemas.RMS_NORM, _rms_norm),
        _rule(schemas.BIAS_ADD, _bias_add, lambda bias, **_: bias.is_graph_input()),
        *(_rule(schema, _glu(name), _halves_of_gate_up) for name, schema in schemas.GLUS.items()),
        _rule(schemas.RESIDUAL_ADD, lambda op, residual, x: op.Add(residual, x)),
    ]


def _rule(
    schema: Schema,
    target: Callable[..., Value],
    check: Callable[..., bool] = lambda **_: True,
    **fixed: float,
) -> pattern.RewriteRule:
    """Makes a rule from a pattern whose variables are named as the schema's operands are."""
    return pattern.RewriteRule(
        target,
        lambda op, **bound: _plugin(op, schema, bound | fixed),
        lambda _context, **bound: check(**bound),
    )


def _plugin(op: Op, schema: Schema, bound: Mapping[str, Any]) -> Value:
    inputs = [bound[name] for name in schema.inputs]
    attributes = {name: kind(_number(bound[name])) for name, kind in schema.attributes.items()}
    build = getattr(op, schema.name)
    return build(*inputs, **attributes, _domain=schemas.DOMAIN, _outputs=len(schema.outputs))


def _number(source: Any) -> Any:
    if isinstance(source, ir.Value):
        return None if source.const_value is None else source.const_value.numpy().item()
    return source.value if isinstance(source, ir.Attr) else source


def _embedding(op: Op, table: Value, tokens: Value) -> Value:
    return op.Cast(op.Gather(table, tokens, axis=0), to=_FLOAT)


def _embedding_with_images(op: Op, image_embeddings: Value, table: Value, tokens: Value) -> Value:
    in_image = op.GreaterOrEqual(tokens, schemas.IMAGE_TOKEN)
    text = _embedding(op, table, op.Where(in_image, 0, tokens))
    rows = op.Where(in_image, op.Sub(tokens, schemas.IMAGE_TOKEN), 0)
    return op.Where(op.Unsqueeze(in_image, [1]), op.Gather(image_embeddings, rows, axis=0), text)


def _grid_rotary_table(
    op: Op, coordinates: Value, frequencies: Value, halves: Value, flat: Value
) -> Value:
    angles = op.Reshape(
        op.Mul(op.Unsqueeze(coordinates, [2]), op.Reshape(frequencies, halves)), flat
    )
    return op.Concat(op.Cos(angles), op.Sin(angles), axis=-1)


def _gather_rows(op: Op, x: Value, sample_rows: Value) -> Value:
    return op.Gather(x, sample_rows, axis=0)


def _column(op: Op, positions: Value) -> Value:
    return op.Unsqueeze(op.Cast(positions, to=_FLOAT), [1])


def _rotary_table(op: Op, frequencies: Value, positions: Value) -> Value:
    angles = op.Mul(_column(op, positions), frequencies)
    return op.Concat(op.Cos(angles), op.Sin(angles), axis=-1)


def _amplified_rotary_table(
    op: Op, frequencies: Value, positions: Value, amplitude: Value
) -> Value:
    return op.Mul(_rotary_table(op, frequencies, positions), amplitude)


def _gemm(op: Op, x: Value, weight: Value) -> Value:
    return op.Gemm(x, op.Cast(weight, to=_FLOAT), transB=1)


def _quantized_gemm(op: Op, x: Value, x_scale: Value, weight: Value, scale: Value) -> Value:
    codes = op.Cast(
        op.Clip(op.Div(x, x_scale), -FP8_MAX, FP8_MAX), to=int(ir.DataType.FLOAT8E4M3FN)
    )
    return op.Mul(_gemm(op, op.Mul(op.Cast(codes, to=_FLOAT), x_scale), weight), scale)


def _fp8_gemm(op: Op, x: Value, weight: Value, scale: Value) -> Value:
    largest = op.ReduceMax(op.Abs(x), [-1], keepdims=1)
    return _quantized_gemm(op, x, op.Clip(op.Div(largest, FP8_MAX), MIN_SCALE), weight, scale)


def _fp8_static_gemm(op: Op, x: Value, weight: Value, scale: Value, input_scale: Value) -> Value:
    return _quantized_gemm(op, x, op.ReduceMax(input_scale, [0], keepdims=0), weight, scale)


def _rms_norm(op: Op, x: Value, weight: Value, epsilon: Value) -> Value:
    return op.RMSNormalization(x, weight, epsilon=epsilon, axis=-1)


def _add_rms_norm(op: Op, residual: Value, x: Value, weight: Value, epsilon: Value) -> Value:
    total = op.Add(residual, x)
    return _rms_norm(op, total, weight, epsilon), total


def _bias_add(op: Op, x: Value, bias: Value) -> Value:
    return op.Add(x, bias)


def _slices(op: Op, x: Value, axis: int, *bounds: Value) -> list[Value]:
    """Matches adjacent slices of `x`, from 0 to each bound in turn."""
    return [op.Slice(x, a, b, [axis], [1]) for a, b in itertools.pairwise(([0], *bounds))]


def _glu(activation: str) -> Callable[..., Value]:
    def target(op: Op, gate_up: Value, middle: Value, end: Value) -> Value:
        gate, up = _slices(op, gate_up, 1, middle, end)
        return op.Mul(_ACTIVATIONS[activation](op, gate), up)

    return target


def _halves_of_gate_up(gate_up: Value, middle: Value, end: Value) -> bool:
    return bool(2 * _number(middle) == _number(end) == gate_up.shape[1])


class _Attention(pattern.RewriteRuleClassBase):
    """Matches RoPE, query scaling and attention over a fused QKV. The encoder's has no mask."""

    def __init__(
        self,
        step: Mapping[str, ir.Value],
        *,
        causal: bool = True,
        windowed: bool = False,
        scaled: bool = False,
    ) -> None:
        super().__init__()
        self.step, self.causal, self.windowed, self.scaled = step, causal, windowed, scaled

    def pattern(self, op: Op, qkv: Value, rotary: Value) -> Value:
        var, attribute = pattern.Var, pattern.AttrVar
        exact = {"_allow_other_attributes": False}
        q, k, v = _slices(op, op.Unsqueeze(qkv, [0]), 2, var("q_end"), var("k_end"), var("v_end"))
        cos, sin = _slices(op, op.Unsqueeze(rotary, [0]), 2, var("half"), var("dim"))
        q = op.RotaryEmbedding(q, cos, sin, num_heads=attribute("rotated_heads"), **exact)
        k = op.RotaryEmbedding(k, cos, sin, num_heads=attribute("rotated_kv_heads"), **exact)
        heads = {"q_num_heads": attribute("heads"), "kv_num_heads": attribute("kv_heads")}
        if not self.causal:
            return op.Squeeze(op.Attention(q, k, v, **heads, **exact), [0])
        positions = var("positions")
        if self.scaled:
            periods = op.Floor(op.Div(_column(op, positions), var("query_scale_length")))
            q = op.Mul(q, op.Add(op.Mul(op.Log(op.Add(periods, 1)), var("query_scale_beta")), 1))
        distance = op.Sub(op.Unsqueeze(positions, [1]), positions)
        visible = op.GreaterOrEqual(distance, 0)
        if self.windowed:
            visible = op.And(visible, op.Less(distance, var("window")))
        attended = op.Attention(q, k, v, visible, **heads, **exact)
        return op.Squeeze(attended, [0])

    def check(self, op: Op, *_: Any, **bound: Value) -> Any:
        heads, kv_heads, dim = (_number(bound[name]) for name in ("heads", "kv_heads", "dim"))
        ends = [_number(bound[name]) for name in ("half", "q_end", "k_end", "v_end")]
        rotated = [_number(bound[name]) for name in ("rotated_heads", "rotated_kv_heads")]
        fused = [dim // 2, *(dim * (heads + i * kv_heads) for i in range(3))]
        return ends == fused and rotated == [heads, kv_heads]

    def rewrite(self, op: Op, **bound: Value) -> Value:
        if not self.causal:
            return _plugin(op, schemas.IMAGE_ATTENTION, {**self.step, **bound})
        # A layer's place in the cache depends on the other layers, so inject.py sets it later.
        plain = {"window": 0, "query_scale_beta": 0, "query_scale_length": 1, "group": 0, "slot": 0}
        return _plugin(op, schemas.PAGED_WINDOW_ATTENTION, {**plain, **self.step, **bound})
