"""The GPU kernels that treat each row separately, against their torch references."""

import pytest
import torch

from mbuild_plugins import reference, schemas
from support.tensors import assert_bf16_close, noise

ROWS = 3
WIDTHS = [37, 9000]


def plain_case(op, width):
    """Returns an op's inputs and attributes, and the reference's outputs."""
    x, residual, weight = noise(ROWS, width).bfloat16(), noise(ROWS, width, seed=1), noise(width)
    x[1] = residual[1] = 0  # a row of zeros has no scale of its own
    if op == "RmsNorm":
        inputs = {"x": residual, "weight": weight}
        return inputs, {"epsilon": 0.1}, [reference.rms_norm(residual, weight, 0.1)]
    if op == "AddRmsNorm":
        inputs = {"residual": residual, "x": x, "weight": weight}
        return inputs, {"epsilon": 0.1}, reference.add_rms_norm(residual, x.float(), weight, 0.1)
    if op == "BiasAdd":
        return {"x": x, "bias": weight}, {}, [reference.bias_add(x.float(), weight)]
    return {"x": x}, {}, [x.float()]


def outputs_of(schema, out_dtype, width):
    kinds = {"out": (out_dtype, ROWS, width), "sum": ("F32", ROWS, width)}
    return {name: kinds.get(name, ("F32", ROWS, 1)) for name in schema.outputs}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("op", ["RmsNorm", "AddRmsNorm", "BiasAdd", "Copy"])
def test_plain_ops(rig, op, width):
    inputs, attributes, expected = plain_case(op, width)
    results = rig.op(op, inputs, outputs_of(schemas.SCHEMAS[op], "BF16", width), **attributes)
    for ours, theirs in zip(results, expected, strict=True):
        assert_bf16_close(ours, theirs)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("op", "static"), [key for key in schemas.QUANTIZING if "Attention" not in key[0]]
)
def test_quantizing_ops(rig, op, static, width):
    if not rig.config.sku.architecture.fp8:
        pytest.skip("this GPU runs FP8 layers as W8A16")
    schema = schemas.QUANTIZING[op, static]
    inputs, attributes, (expected, *_) = plain_case(op, width)
    if static:
        inputs["input_scale"] = torch.tensor([0.0004, 0.001, 0.0007])  # so small that rows saturate
    ours, *_, scale = rig.op(
        schema.name, inputs, outputs_of(schema, "F8_E4M3", width), **attributes
    )
    codes, expected_scale = reference.quantize(expected, inputs.get("input_scale"))
    torch.testing.assert_close(scale, expected_scale, rtol=1e-5, atol=0)
    assert ours.float().abs().max() == 448
    # A value on the edge between two codes may round either way.
    steps = (ours.view(torch.uint8).int() - codes.view(torch.uint8)).abs()[codes.float() != 0]
    assert steps.max() <= 1
    assert steps.float().mean() < 0.01
    assert (ours.float()[codes.float() == 0].abs() <= 2**-9).all()


@pytest.mark.parametrize("splits", [2, 5])
def test_a_norm_adds_up_the_splits_of_the_gemm_before_it(rig, splits):
    parts, residual, weight = noise(splits, ROWS, 37), noise(ROWS, 37, seed=1), noise(37)
    inputs = {"residual": residual, "x": (residual * torch.nan).bfloat16(), "weight": weight}
    outputs = outputs_of(schemas.ADD_RMS_NORM, "BF16", 37)
    inputs["partial_sums"] = parts
    results = rig.op("AddRmsNorm", inputs, outputs, {"splits": splits}, epsilon=0.1)
    expected = reference.add_rms_norm(residual, parts.sum(0), weight, 0.1)
    for ours, theirs in zip(results, expected, strict=True):
        assert_bf16_close(ours, theirs)


def test_gathers(rig):
    table, rows = noise(50, 1100).bfloat16(), torch.tensor([49, 0, 49], dtype=torch.int32)
    [out] = rig.op("Embedding", {"table": table, "tokens": rows}, {"out": ("F32", 3, 1100)})
    assert torch.equal(out, reference.embedding(table, rows))
    [out] = rig.op("GatherRows", {"x": table, "sample_rows": rows}, {"out": ("BF16", 3, 1100)})
    assert torch.equal(out, reference.gather_rows(table, rows))


def test_an_embedding_row_past_2_to_the_31_elements(rig):
    table, row = rig.empty("BF16", 2**21 + 1, 1024), noise(1024).bfloat16()
    rig.write(table.address + 2**21 * row.nbytes, row)
    tokens, out = rig.put(torch.tensor([2**21], dtype=torch.int32)), rig.empty("F32", 1, 1024)
    [tactic] = rig.tactics("Embedding", arrays := {"table": table, "tokens": tokens, "out": out})
    assert torch.equal(rig.run(tactic.launches, arrays, out)[0][0], row.float())


def test_rotary_table(rig):
    inputs = {"frequencies": noise(24).abs(), "positions": torch.tensor([0, 7, 250_000]).int()}
    [out] = rig.op("RotaryTable", inputs, {"out": ("F32", 3, 48)}, amplitude=1.4)
    torch.testing.assert_close(out, reference.rotary_table(**inputs, amplitude=1.4))
