"""The kernels of the grouped weight formats, against the formats' own `dequantize`."""

import pytest
import torch

from gpu_check.formats import FORMATS
from mbuild.tune.bench import worst_row
from mbuild.tune.cases import random_weight
from mbuild_plugins import reference, schemas
from mbuild_plugins.gpu.launchers import gemm
from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_plugins.weight_formats.grouped import GROUPED_FORMATS, NVFP4
from support.tensors import noise

# With FORMATS, these have every group size and type of scale.
OTHERS = ("int4_g16_f32", "int4_channel_f16_asym", "int8_g64_bf16_asym", "int8_g256_f16_asym")
# No tile divides the first three, and 1,050 inputs are unaligned. Tiles divide the last.
SHAPES = [(1, 70, 1050), (17, 66, 1040), (130, 66, 560), (16, 64, 2048)]
ROUNDING = 0.005
"""A row's relative error, from rounding each scale, weight and result to BF16."""


def usual_or_heavy(cases, usual):
    return [
        pytest.param(case, marks=() if case in usual else pytest.mark.clients) for case in cases
    ]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def multiply(rig, weight_format, tensors, x):
    arrays = rig.put_weight(weight_format, tensors) | {"x": rig.put(x.bfloat16())}
    arrays["out"] = rig.empty("F32", len(x), len(tensors["weight"]))
    tactic, *_ = rig.tactics(weight_format.op_name, arrays, weight_format.attributes)
    return rig.run(tactic.launches, arrays, arrays["out"])[0]


@pytest.mark.parametrize(
    "name", usual_or_heavy([each.name for each in GROUPED_FORMATS.values()], (*FORMATS, *OTHERS))
)
def test_every_code_and_zero_point_converts_exactly(rig, name):
    """With small whole activations, and scales that are powers of two, nothing is rounded."""
    weight_format, x = WEIGHT_FORMATS[name], torch.randint(-2, 3, (2, 592)).float()
    tensors = random_weight(weight_format, 37, 592)
    tensors["scale"] = (2 ** torch.randint(4, tensors["scale"].shape)).to(tensors["scale"].dtype)
    tensors["output_scale"] = 0.5 ** torch.randint(4, (37,))
    expected = weight_format.multiply(x, **tensors)
    assert torch.equal(multiply(rig, weight_format, tensors, x), expected)


def test_nvfp4_is_exact_for_every_pair_of_code_and_scale(rig):
    scales = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    tensors = {
        "weight": (0x10 + 0x22 * torch.arange(8)).byte().repeat(len(scales), 1),
        "scale": scales.view(torch.float8_e4m3fn)[:, None],
        "output_scale": torch.ones(len(scales)),
    }
    assert torch.equal(multiply(rig, NVFP4, tensors, torch.eye(16)), NVFP4.dequantize(**tensors).T)


@pytest.mark.parametrize(
    "case",
    usual_or_heavy(
        [(target, name) for target in ("a100", "l40s", "h100", "b200") for name in FORMATS],
        [("l40s", "int4_g32_u8_asym"), ("h100", "fp8_g128_f32")],
    ),
    ids="-".join,
)
def test_every_tile_whole_split_and_gated(rig_for, monkeypatch, case):
    rig, weight_format = rig_for(case[0]), WEIGHT_FORMATS[case[1]]
    monkeypatch.setattr(gemm, "best_few", lambda tactics, *_: tactics)
    for number, (rows, outputs, inputs) in enumerate(SHAPES):
        op, gated, x = weight_format.op_name, number == 2, noise(rows, inputs).bfloat16().float()
        tensors = random_weight(weight_format, outputs * (1 + gated), inputs)
        arrays = rig.put_weight(weight_format, tensors) | {"x": rig.put(x.bfloat16())}
        if weight_format.codes == "fp8" and rig.config.sku.architecture.fp8:
            codes, row_scales = reference.quantize(x)
            op, x = schemas.BLOCK_W8A8_GEMM.name, codes.float() * row_scales
            arrays |= {"x": rig.put(codes), "x_scale": rig.put(row_scales)}
        arrays["out"] = rig.empty("BF16", rows, outputs)
        expected = weight_format.multiply(x, **tensors)
        expected = reference.swiglu(expected) if gated else expected
        for tactic in rig.tactics("Gated" * gated + op, arrays, weight_format.attributes):
            if tactic.splits <= 2:
                [out] = rig.run(tactic.launches, arrays, arrays["out"])
                # SwiGLU multiplies two results.
                assert worst_row(out.float(), expected) < ROUNDING * (1 + gated), tactic.name


@pytest.mark.parametrize("name", ["int8_g32_u8", "int8_channel_bf16", "int8_g16_f32"])
@pytest.mark.parametrize("op", [schemas.INT8_EMBEDDING, schemas.INT8_EMBEDDING_WITH_IMAGES])
def test_int8_embedding(rig, name, op):
    weight_format, tokens = WEIGHT_FORMATS[name], torch.tensor([36, 0, 17], dtype=torch.int32)
    tensors = random_weight(weight_format, 37, 530)
    images = {role: noise(3, 530) for role in op.activations}
    if images:
        tokens[1] = schemas.IMAGE_TOKEN + 2
    arrays = dict(zip(op.weights, rig.put_weight(weight_format, tensors).values(), strict=True))
    arrays |= {role: rig.put(each) for role, each in (images | {"tokens": tokens}).items()}
    arrays["out"] = rig.empty("F32", 3, 530)
    [tactic] = rig.tactics(op.name, arrays, weight_format.attributes)
    expected = op.reference(*images.values(), *tensors.values(), tokens, **weight_format.attributes)
    torch.testing.assert_close(rig.run(tactic.launches, arrays, arrays["out"])[0], expected)


def test_concat(rig):
    given = {"left": noise(3, 1030).bfloat16(), "right": noise(3, 1100, seed=1).bfloat16()}
    [out] = rig.op(schemas.CONCAT.name, given, {"out": ("BF16", 3, 2130)})
    assert torch.equal(out, reference.concat(**given))
