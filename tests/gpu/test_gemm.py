import pytest
import torch

from mbuild_plugins import panels, reference
from mbuild_plugins.gpu.launch import Array
from mbuild_plugins.gpu.launchers.gemm import unpack_panels
from support.tensors import assert_bf16_close, noise

# Each tile, split and whole, at sizes that no tile divides. The last has several bands of rows.
SHAPES = [(1, 70, 2100), (16, 64, 80), (17, 130, 1040), (65, 129, 300), (2100, 130, 24)]


@pytest.mark.parametrize("target", ["a100", "l40s", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize("fp8", [False, True])
def test_gemm(rig_for, target, fp8):
    rig = rig_for(target)
    for rows, outputs, inputs in SHAPES:
        x, weight = noise(rows, inputs), noise(outputs, inputs, seed=1)
        scale = noise(outputs, seed=2).abs() / 100 / inputs**0.5
        if not fp8:
            op, given = "Bf16Gemm", {"x": x.bfloat16(), "weight": (weight / inputs**0.5).bfloat16()}
            expected = reference.bf16_gemm(given["x"].float(), given["weight"])
        elif rig.setup.sku.architecture.fp8:
            op, given = "W8A8Gemm", dict(zip(("x", "x_scale"), reference.quantize(x), strict=True))
            given |= {"weight": reference.to_fp8(weight * 100), "scale": scale}
            expected = reference.w8a8_gemm(**given)
        else:
            op = "Fp8Gemm"
            given = {"x": x.bfloat16(), "weight": reference.to_fp8(weight * 100), "scale": scale}
            expected = reference.fp8_gemm(**given | {"x": given["x"].float()})
        [out] = rig.op(op, given, {"out": ("BF16", rows, outputs)})
        assert_bf16_close(out, expected)


def test_a_decode_splits_its_inputs(rig):
    arrays = {"x": (1, 5120), "weight": (5120, 5120), "out": (1, 5120)}
    multiply, _ = rig.launches("Bf16Gemm", {n: Array(0, "BF16", s) for n, s in arrays.items()})
    assert multiply.grid[0] * multiply.grid[1] >= 2 * rig.setup.sku.multiprocessors


def test_sm80_widens_every_fp8_code_exactly(rig_for):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    weight = codes.view(torch.float8_e4m3fn)[:, None]
    given = {"x": torch.ones(1, 1).bfloat16(), "weight": weight, "scale": torch.ones(len(codes))}
    [out] = rig_for("a100").op("Fp8Gemm", given, {"out": ("F32", 1, len(codes))})
    assert torch.equal(out[0], weight.float().flatten())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_panels_become_rows(rig, dtype):
    weight = noise(37, 301).to(dtype)
    stored = rig.put(panels.pack(weight))
    out = rig.empty(stored.dtype, *weight.shape)
    [rows] = rig.run([unpack_panels(rig.setup, stored.address, out)], out)
    assert torch.equal(rows.float(), weight.float())
