"""Each CPU kernel against its torch reference, in each instruction set."""

import pytest
import torch

from mbuild_plugins import reference
from support.cpu_ops import VOCABULARY, OneOp, step_of
from support.tensors import noise


def assert_close(ours, expected, tolerance=1e-5):
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)


# Every tile height, either side of the upcasting threshold, and past one block of rows or inputs.
GEMM_SHAPES = [(rows, 37, 50) for rows in range(1, 9)]
GEMM_SHAPES += [
    (1, 1, 1),
    (12, 64, 600),
    (16, 64, 1024),
    (39, 130, 1030),
    (41, 83, 2051),
    (530, 70, 66),
]


@pytest.mark.parametrize("fp8", [False, True])
def test_gemm(kernels, fp8):
    for rows, outputs, inputs in GEMM_SHAPES:
        x = noise(rows, inputs).bfloat16().float()  # exact in every instruction set's operands
        weight = noise(outputs, inputs, seed=1) / inputs**0.5
        if fp8:
            weights = [(weight * 64).to(torch.float8_e4m3fn), noise(outputs).abs() / 64]
            op, expected = "Fp8Gemm", reference.fp8_gemm(x, *weights)
        else:
            weights = [weight.bfloat16()]
            op, expected = "Bf16Gemm", reference.bf16_gemm(x, *weights)
        [ours] = OneOp(kernels, op, [inputs], [outputs], weights)(step_of(rows), x)
        assert_close(ours, expected)
        [last] = OneOp(kernels, op, [inputs], [outputs], weights, threads=1)(step_of(1), x[-1:])
        assert torch.equal(last, ours[-1:]), (rows, outputs, inputs)


@pytest.mark.parametrize("rows", [1, 20])
def test_every_fp8_code_has_its_exact_value(kernels, rows):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    weight = codes.view(torch.float8_e4m3fn)[:, None]
    gemm = OneOp(kernels, "Fp8Gemm", [1], [len(codes)], [weight, torch.ones(len(codes))])
    assert torch.equal(gemm(step_of(rows), torch.ones(rows, 1))[0][-1], weight.float().flatten())


@pytest.mark.parametrize("width", [1, 37, 960])
def test_rowwise_ops(kernels, width):
    step = step_of(3, 20)
    x, other, vector = noise(23, width), noise(23, width, seed=1), noise(width, seed=2)

    [out] = OneOp(kernels, "RmsNorm", [width], [width], [vector], epsilon=0.1)(step, x)
    assert_close(out, reference.rms_norm(x, vector, 0.1))
    both = OneOp(kernels, "AddRmsNorm", [width] * 2, [width] * 2, [vector], epsilon=0.1)
    assert_close(both(step, x, other), reference.add_rms_norm(x, other, vector, 0.1))
    [out] = OneOp(kernels, "BiasAdd", [width], [width], [vector])(step, x)
    assert_close(out, reference.bias_add(x, vector))
    gate_up = torch.cat([x * 40, other], 1)  # far enough out that a naive sigmoid overflows
    [out] = OneOp(kernels, "SwiGlu", [2 * width], [width])(step, gate_up)
    assert_close(out, reference.swiglu(gate_up))
    [out] = OneOp(kernels, "Concat", [2 * width, width], [3 * width])(step, gate_up, x)
    assert torch.equal(out, reference.concat(gate_up, x))
    [out] = OneOp(kernels, "GatherRows", [width], [width])(step, x)
    assert torch.equal(out, reference.gather_rows(x, torch.tensor([2, 22])))
    table = noise(VOCABULARY, width).bfloat16()
    [out] = OneOp(kernels, "Embedding", [], [width], [table])(step)
    assert torch.equal(out, reference.embedding(table, torch.tensor(step.tokens)))


def test_rotary_table(kernels):
    step, frequencies = step_of(900, 5), noise(8).abs()
    [out] = OneOp(kernels, "RotaryTable", [], [16], [frequencies], amplitude=1.4)(step)
    assert_close(out, reference.rotary_table(frequencies, torch.tensor(step.positions), 1.4))


def test_a_program_that_does_not_fit_its_weights_is_refused():
    with pytest.raises(ValueError, match="Bf16Gemm: a weight is missing or has the wrong size"):
        OneOp("portable", "Bf16Gemm", [32], [32], [noise(16, 32).bfloat16()])
