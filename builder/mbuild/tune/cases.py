"""Makes random operands for one op at one shape, with the result of its torch reference."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mbuild_plugins import reference, schemas
from mbuild_plugins.dtypes import from_onnx, to_torch
from mbuild_plugins.weight_formats.base import WeightFormat
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_plugins.weight_formats.fp8 import FP8
from mbuild_plugins.weight_formats.grouped import CODES, GroupedFormat, grouped_format
from mbuild_runtime.format.launches import Op

PLAIN_OPS = {fused.name: plain for (plain, _), fused in schemas.QUANTIZING.items()}
_SPLITS = 3
_DEQUANTIZED_ROWS = 4096  # at a time, since a whole head would take gigabytes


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
    allowance: float = 0.0
    """The relative error that is due to rounding which the reference leaves out."""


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
    if op.kind not in schemas.QUANTIZED_GEMMS and schemas.SCHEMAS[op.kind] not in schemas.GEMMS:
        return rowwise_case(op, rows)  # it has a kernel of its own
    given = {"x": noise(op.buffers["x"].dtype, rows, op.buffers["x"].width)}
    left = given["x"].float()
    if "x_scale" in op.buffers:
        given["x_scale"] = torch.rand(rows, 1) + 0.5
        left = left * given["x_scale"]
    elif op.attributes.get("quantize_input"):
        if stored := op.weights.get("input_scale"):
            given["input_scale"] = torch.full(stored.shape, 0.0155)
        in_fp8, row_scales = reference.quantize(left, given.get("input_scale"))
        left = in_fp8.float() * row_scales
    weight_format = format_of(op)
    weights = random_weight(weight_format, op.weights["weight"].shape[0], left.shape[1])
    parts = zip(*(torch.split(each, _DEQUANTIZED_ROWS) for each in weights.values()), strict=True)
    out = torch.cat([weight_format.multiply(left, *part) for part in parts], 1)
    gated = out.shape[1] != op.buffers["out"].width
    copies = min(cold_bytes // weights["weight"].nbytes, 32)
    turns = [{}, *({role: w.clone() for role, w in weights.items()} for _ in range(copies))]
    return Case(given | weights, {"out": reference.swiglu(out) if gated else out}, turns=turns)


def format_of(op: Op) -> WeightFormat:
    """Returns the format of a GEMM's weight, or of every expert's."""
    roles = {role.removeprefix("down_") for role in op.weights}
    if codes := (schemas.QUANTIZED_GEMMS | schemas.QUANTIZED_EXPERTS).get(op.kind):
        return _grouped_format(op, codes, asymmetric="zero_point" in roles)
    return FP8 if "scale" in roles else BF16


def _grouped_format(op: Op, codes: str, *, asymmetric: bool = False) -> GroupedFormat:
    group_size, scale_type = (int(op.attributes[key]) for key in ("group_size", "scale_type"))
    return grouped_format(codes, group_size, from_onnx(scale_type), asymmetric)


def random_weight(weight_format: WeightFormat, outputs: int, inputs: int) -> dict[str, Tensor]:
    """Returns the tensors of a weight whose products are about 1 in size."""
    if not isinstance(weight_format, GroupedFormat):
        weight = noise(weight_format.tensors["weight"].dtype, outputs, inputs)
        if weight_format is BF16:
            return {"weight": weight / inputs**0.5}
        return {"weight": weight, "scale": (torch.rand(outputs) + 0.5) / inputs**0.5}
    codes, declared = CODES[weight_format.codes], weight_format.tensors
    shapes = {role: tensor.shape([outputs], inputs) for role, tensor in declared.items()}
    typical_code = {"int4": 6, "int8": 100, "e2m1": 3, "fp8": 1}[weight_format.codes]
    tensors = {
        "weight": torch.randint(256, shapes["weight"], dtype=torch.uint8)
        if codes.dtype == "U8"
        else noise(codes.dtype, *shapes["weight"]),
        "scale": (1 + torch.rand(shapes["scale"]) * 255).to(to_torch(weight_format.scale_dtype)),
        "output_scale": (torch.rand(outputs) + 0.5) / (150 * typical_code * inputs**0.5),
    }
    if weight_format.asymmetric:
        end = 2 * codes.middle * codes.zero_point_steps
        tensors["zero_point"] = torch.randint(end, shapes["zero_point"], dtype=torch.uint8)
    return tensors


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
    if schema in (schemas.INT8_EMBEDDING, schemas.INT8_EMBEDDING_WITH_IMAGES):
        table = random_weight(_grouped_format(op, "int8"), *op.weights["table"].shape)
        given |= dict(zip(schema.weights, table.values(), strict=True))
    else:
        given |= {r: noise(op.weights[r].dtype, *op.weights[r].shape) for r in schema.weights}
    for role in schema.step:
        given[role] = torch.randint(
            len(given.get("table", given.get("x", range(2048)))), (rows,)
        ).int()
    if "image_embeddings" in given:
        given["tokens"][::2] = schemas.IMAGE_TOKEN + torch.arange(0, rows, 2)
    wide = (x.float() if x.is_floating_point() else x for x in given.values())
    assert schema.reference is not None, f"{plain} has no reference"
    results = schema.reference(*wide, **attributes)
    expected = dict(
        zip(schema.outputs, results if isinstance(results, tuple) else [results], strict=True)
    )
    product = "x" if plain == schemas.ADD_RMS_NORM.name else None
    return add_scales_and_splits(op, Case(given, expected), product)
