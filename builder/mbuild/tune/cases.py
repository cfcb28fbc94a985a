"""Makes random operands for one op at one shape, with the result of its torch reference."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mbuild_plugins import reference, schemas
from mbuild_plugins.dtypes import to_torch
from mbuild_runtime.format.launches import Op

PLAIN_OPS = {fused.name: plain for (plain, _), fused in schemas.QUANTIZING.items()}
_SPLITS = 3


@dataclass
class Case:
    inputs: dict[str, Tensor]
    """The operands, by their symbols in the launches."""
    expected: dict[str, Tensor]
    """The reference's outputs in float32. If the op quantizes, `out` is the value before that."""
    counts: dict[str, int] = field(default_factory=dict)
    pool: Tensor | None = None
    """The KV cache, whose address is the input `kv_pool`."""
    turns: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    """What changes from one timed run to the next, so that none finds its operands in L2."""


def noise(dtype: str, *shape: int) -> Tensor:
    """Returns random values of about 1 in size."""
    return torch.randn(shape).to(to_torch(dtype))


def add_scales_and_splits(op: Op, case: Case, product: str | None) -> Case:
    """Adds static scales, and splits the input `product` into partial sums as a GEMM would."""
    if stored := op.weights.get("input_scale"):
        largest = case.expected["out"].abs().max() / 448
        case.inputs["input_scale"] = largest * torch.linspace(0.5, 1, stored.shape[0] + 1)[1:]
    if product:
        whole = case.inputs[product]
        case.inputs["partial_sums"], case.counts["splits"] = whole, 1
        if len(whole) <= 2 * _SPLITS:
            parts = torch.randn(_SPLITS - 1, *whole.shape)
            case.inputs["partial_sums"] = torch.cat([parts, whole - parts.sum(0, keepdim=True)])
            case.inputs[product], case.counts["splits"] = torch.full_like(whole, math.nan), _SPLITS
    return case


def gemm_case(op: Op, rows: int, cold_bytes: int) -> Case:
    if schemas.SCHEMAS[op.kind] not in schemas.GEMMS:  # a weight format with a kernel of its own
        return rowwise_case(op, rows)
    weight, x = op.weights["weight"], op.buffers["x"]
    outputs, inputs = weight.shape
    given = {"x": noise(x.dtype, rows, inputs), "weight": noise(weight.dtype, outputs, inputs)}
    left = given["x"].float()
    if "x_scale" in op.buffers:
        given["x_scale"] = torch.rand(rows, 1) + 0.5
        left = left * given["x_scale"]
    elif op.attributes.get("quantize_input"):
        if stored := op.weights.get("input_scale"):
            given["input_scale"] = torch.full(stored.shape, 0.0155)
        codes, row_scales = reference.quantize(left, given.get("input_scale"))
        left = codes.float() * row_scales
    if "scale" in op.weights:
        given["scale"] = (torch.rand(outputs) + 0.5) / inputs**0.5
        out = reference.fp8_gemm(left, given["weight"], given["scale"])
    else:
        given["weight"] /= inputs**0.5
        out = reference.bf16_gemm(left, given["weight"])
    gated = outputs != op.buffers["out"].width
    copies = min(cold_bytes // weight.nbytes, 32)
    turns = [{}, *({"weight": given["weight"].clone()} for _ in range(copies))]
    return Case(given, {"out": reference.swiglu(out) if gated else out}, turns=turns)


def image_attention_case(op: Op, rows: int, images: int) -> Case:
    """The case has a large image, a small one, and the empty images that pad the offsets."""
    heads, dim = int(op.attributes["heads"]), op.buffers["rotary"].width
    qkv = noise("BF16", rows, 3 * heads * dim)
    rotary = reference.rotary_table(torch.rand(dim // 2), torch.arange(rows), 1)
    offsets = [0, rows - max(rows // 16, 1), *[rows] * (images - 1)]
    out = [
        reference.image_attention(qkv[a:b].float(), rotary[a:b], heads)
        for a, b in itertools.pairwise(offsets)
        if b > a
    ]
    inputs = {"qkv": qkv, "rotary": rotary, "image_offsets": torch.tensor(offsets).int()}
    return Case(inputs, {"out": torch.cat(out)}, {"images": images})


def rowwise_case(op: Op, rows: int) -> Case:
    plain, attributes = PLAIN_OPS.get(op.kind, op.kind), op.attributes
    schema, height = schemas.SCHEMAS[plain], rows * int(attributes.get("patches", 1))
    given = {r: noise(op.buffers[r].dtype, height, op.buffers[r].width) for r in schema.activations}
    given |= {
        role: noise(op.weights[role].dtype, *op.weights[role].shape) for role in schema.weights
    }
    for role in schema.step:
        given[role] = torch.randint(
            len(given.get("table", given.get("x", range(2048)))), (rows,)
        ).int()
    if "image_embeddings" in given:
        given["tokens"][::2] = schemas.IMAGE_TOKEN + torch.arange(0, rows, 2)
    wide = (x if x.dtype == torch.int32 else x.float() for x in given.values())
    assert schema.reference is not None, f"{plain} has no reference"
    results = schema.reference(*wide, **attributes)
    expected = dict(
        zip(schema.outputs, results if isinstance(results, tuple) else [results], strict=True)
    )
    product = "x" if plain == schemas.ADD_RMS_NORM.name else None
    return add_scales_and_splits(op, Case(given, expected), product)
