"""The CPU's experts against the dense GEMMs of the same format, with routing by torch."""

import pytest
import torch

from mbuild_plugins.weight_formats import WEIGHT_FORMATS
from mbuild_runtime import _core
from support.cpu_ops import as_stored, multiply, random_tensors
from support.tensors import noise

EXPERTS, CHOSEN, HIDDEN, WIDTH, SCALE = 7, 3, 48, 80, 1.5
FORMATS = ["bf16", "fp8", "fp8_g16_bf16", "nvfp4", "int4_g32_u8_asym", "int4_g32_f16"]
FORMATS += ["int8_g32_u8", "int8_g16_f16_asym"]


class Layer:
    def __init__(self, kernels, name):
        self.kernels, self.format = kernels, WEIGHT_FORMATS[name]
        self.gate_up = random_tensors(self.format, EXPERTS * 2 * WIDTH, HIDDEN)
        self.down = random_tensors(self.format, EXPERTS * HIDDEN, WIDTH)

    def __call__(self, x, logits, threads=2):
        core = _core.CpuExecutor(self.kernels, threads, 1, 1, 1, 16, False, [0], 1)
        out = torch.full(x.shape, torch.nan)
        core.call(
            self.format.op_name.replace("Gemm", "Experts"),
            [x.numpy(), logits.numpy(), out.numpy()],
            as_stored(self.format, self.gate_up) + as_stored(self.format, self.down),
            self.format.attributes
            | {"chosen": CHOSEN, "expert_size": WIDTH, "routed_scale": SCALE},
        )
        return out

    def each_expert(self, x):
        """Returns [tokens, experts, hidden]."""

        def gemm(tensors, expert, rows, **attributes):
            own = {name: tensor.chunk(EXPERTS)[expert] for name, tensor in tensors.items()}
            return multiply(self.kernels, self.format, own, rows, **attributes)

        gated = [gemm(self.gate_up, expert, x, gated=1) for expert in range(EXPERTS)]
        return torch.stack([gemm(self.down, *each) for each in enumerate(gated)], 1)


@pytest.mark.parametrize("name", FORMATS)
def test_each_token_sums_its_own_experts_whatever_the_batch(kernels, name):
    layer, x, logits = Layer(kernels, name), noise(150, HIDDEN), noise(150, EXPERTS, seed=1)
    logits[:, 2] = -9  # an expert that nobody chooses
    largest, chosen = logits.topk(CHOSEN)
    outputs = layer.each_expert(x)[torch.arange(150)[:, None], chosen]
    terms = outputs * (largest.softmax(1) * SCALE)[..., None]

    ours = layer(x, logits)
    assert ((ours - terms.sum(1)).abs() <= 2e-6 * terms.abs().sum(1)).all()
    for rows in (1, 5):
        assert torch.equal(layer(x[-rows:], logits[-rows:], threads=1), ours[-rows:])


def test_the_lower_expert_wins_a_tie_and_the_others_are_not_read(kernels):
    layer, x = Layer(kernels, "bf16"), noise(1, HIDDEN)
    expected = layer.each_expert(x)[:, [1, 3, 6]].mean(1) * SCALE
    for tensors in (layer.gate_up, layer.down):
        tensors["weight"].view(EXPERTS, -1)[[0, 2, 4, 5]] = torch.nan
    logits = torch.tensor([[0, 1, -1, 1, 1, 1, 1 + 1e-6]])
    torch.testing.assert_close(layer(x, logits), expected, rtol=1e-5, atol=1e-2)


def test_logits_that_are_nan_reach_the_result(kernels):
    assert (
        Layer(kernels, "bf16")(noise(2, HIDDEN), torch.full((2, EXPERTS), torch.nan)).isnan().all()
    )
