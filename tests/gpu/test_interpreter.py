"""The simulator itself: its replays equal Triton's own results, and it catches bad accesses."""

from dataclasses import replace

import pytest
import torch

from support.tensors import noise


@pytest.fixture
def simulated(rig):
    if not rig.driver:
        pytest.skip("a real GPU needs no interpreter")
    return rig


def norm_gemm_and_attention(rig):
    inputs = {"x": noise(3, 37), "weight": noise(37, seed=1)}
    results = rig.op("RmsNorm", inputs, {"out": ("BF16", 3, 37)}, epsilon=0.1)
    inputs = {"x": noise(17, 300).bfloat16(), "scale": noise(70).abs()}
    inputs["weight"] = noise(70, 300, seed=1).to(torch.float8_e4m3fn)
    results += rig.op("Fp8Gemm", inputs, {"out": ("BF16", 17, 70)})
    inputs = {"qkv": noise(150, 3 * 32).bfloat16(), "rotary": noise(150, 16)}
    inputs["image_offsets"] = torch.tensor([0, 9, 150]).int()
    outputs = {"out": ("BF16", 150, 32)}
    return results + rig.op("ImageAttention", inputs, outputs, {"images": 2}, heads=2)


def test_replays_give_the_same_bits_as_tritons_type_checking(simulated, monkeypatch):
    replayed = norm_gemm_and_attention(simulated)
    monkeypatch.setattr("support.replay.ENABLED", False)
    for ours, theirs in zip(replayed, norm_gemm_and_attention(simulated), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("too_short", ["x", "out"])
def test_an_access_past_an_allocation_fails(simulated, too_short):
    arrays = {name: simulated.empty("BF16", 3, 64) for name in ("x", "out")}
    [tactic] = simulated.tactics("Copy", arrays)
    simulated.run(tactic.launches, arrays)
    simulated.device.wait()
    arrays[too_short] = replace(arrays[too_short], address=arrays[too_short].address + 16)
    simulated.run(tactic.launches, arrays)
    with pytest.raises(AssertionError, match="illegal address"):
        simulated.device.wait()
