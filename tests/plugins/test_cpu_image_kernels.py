"""The encoder's own CPU kernels against their torch references, in each instruction set."""

import pytest
import torch

from mbuild_plugins import reference
from mbuild_plugins.schemas import ACTIVATIONS, GLUS
from mbuild_runtime import _core
from support.tensors import noise


@pytest.fixture
def call(kernels):
    core = _core.CpuExecutor(kernels, 2, 1, 1, 1, 16, False, [0], 1)

    def run(op, inputs, out, weights=(), **attributes):
        stored = [weight.view(torch.uint8).numpy() for weight in weights]
        core.call(op, [tensor.numpy() for tensor in (*inputs, out)], stored, attributes)
        return out

    return run


@pytest.mark.parametrize("dim", [8, 20, 64])
@pytest.mark.parametrize("rows", [1, 16, 17, 129, 300])
def test_image_attention_in_any_parts(call, rows, dim):
    qkv, rotary = (
        noise(rows, 3 * 2 * dim),
        reference.rotary_table(noise(dim // 2), torch.arange(rows), 1),
    )

    def attend(step):
        out = torch.full((rows, 2 * dim), torch.nan)
        for head in range(2):
            for first in range(0, rows, step):
                part = {"head": head, "first_row": first, "rows": min(step, rows - first)}
                call("ImageAttention", [qkv, rotary], out, heads=2, **part)
        return out

    # One instruction set rounds queries, keys, values and weights to BF16.
    expected = reference.image_attention(qkv, rotary, 2)
    torch.testing.assert_close(attend(rows), expected, atol=0.02, rtol=0.02)
    assert torch.equal(attend(7), attend(rows))


@pytest.mark.parametrize("op", [*ACTIVATIONS.values(), *GLUS.values()], ids=lambda op: op.name)
def test_each_activation(call, op):
    x = noise(9, 74) * 3
    x[0, :4] = torch.tensor([0, 1e-30, 1e15, -1e15])
    expected = op.reference(x)
    torch.testing.assert_close(call(op.name, [x], torch.empty(expected.shape)), expected)


def test_the_row_ops(call):
    x, y, coordinates, frequencies = (
        noise(9, 37) * 3,
        noise(9, 37, seed=1),
        noise(9, 2) * 50,
        noise(6),
    )
    assert torch.equal(call("ResidualAdd", [x, y], torch.empty(9, 37)), x + y)
    table = call("GridRotaryTable", [coordinates], torch.empty(9, 12), [frequencies])
    torch.testing.assert_close(table, reference.grid_rotary_table(coordinates, frequencies))


def test_operands_that_do_not_fit_are_refused(call):
    with pytest.raises(ValueError, match="wrong shape"):
        call("ErfGelu", [noise(9, 4)], torch.empty(8, 4))
    with pytest.raises(ValueError, match="outside the image"):
        call(
            "ImageAttention",
            [noise(4, 24), noise(4, 8)],
            noise(4, 8),
            heads=1,
            head=0,
            first_row=1,
            rows=4,
        )
