"""Every GEMM tile of every architecture, against the torch reference."""

import pytest
import torch

from mbuild_plugins import panels, reference
from mbuild_plugins.gpu.launchers import gemm
from mbuild_plugins.gpu.launchers.unpack import unpack
from support.tensors import assert_bf16_close, noise

# Sizes that no tile divides. The last has two bands of rows.
SHAPES = [(1, 70, 2100), (16, 64, 2048), (17, 130, 1040), (65, 129, 1040), (1100, 130, 24)]


def operands(op, rows, outputs, inputs):
    """Returns the op's inputs and the reference's result."""
    x, weight = noise(rows, inputs), noise(outputs, inputs, seed=1)
    if op == "Bf16Gemm":
        given = {"x": x.bfloat16(), "weight": (weight / inputs**0.5).bfloat16()}
        return given, reference.bf16_gemm(given["x"].float(), given["weight"])
    scale = noise(outputs, seed=2).abs() / 100 / inputs**0.5
    given = {"x": x.bfloat16(), "weight": reference.to_fp8(weight * 100), "scale": scale}
    if op == "Fp8Gemm":
        return given, reference.fp8_gemm(**given | {"x": given["x"].float()})
    given["x"], given["x_scale"] = reference.quantize(x)
    return given, reference.w8a8_gemm(**given)


@pytest.mark.parametrize(
    ("target", "op"),
    [
        *((target, "Bf16Gemm") for target in ("a100", "l40s", "h100", "b200")),
        *((target, "W8A8Gemm") for target in ("l40s", "h100", "b200")),
        *((target, "Fp8Gemm") for target in ("a100", "l40s", "h100")),
    ],
)
def test_every_tile_whole_split_and_gated(rig_for, monkeypatch, target, op):
    rig = rig_for(target)
    monkeypatch.setattr(gemm, "best_few", lambda tactics, *_: tactics)
    for rows, outputs, inputs in SHAPES:
        for gated in (False, True):
            given, expected = operands(op, rows, outputs * (1 + gated), inputs)
            arrays = {name: rig.put(tensor) for name, tensor in given.items()}
            arrays["out"] = rig.empty("BF16", rows, outputs)
            for tactic in rig.tactics("Gated" * gated + op, arrays):
                if tactic.splits <= 2:
                    [out] = rig.run(tactic.launches, arrays, arrays["out"])
                    assert_bf16_close(out, reference.swiglu(expected) if gated else expected)


def test_sm80_dequantizes_every_fp8_code_exactly(rig_for):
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
    launch = unpack(rig.config, panels.PAIRS, out.dtype, 301)
    [rows] = rig.run([launch], {"panels": stored, "out": out}, out, panel_count=3, outputs=37)
    assert torch.equal(rows.float(), weight.float())
