"""The search that rounds rows of weights to int4 and int8."""

import pytest
import torch
from torch.nn import functional

from mbuild.quantize.formats import INT4, INT8
from mbuild.quantize.rounding import quantize_rows
from mbuild_plugins.dtypes import to_torch

pytestmark = pytest.mark.parametrize("target", [INT4, INT8], ids=["int4", "int8"])
STEPS = {INT4.name: 15, INT8.name: 254}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def rounded(rows, target, importance=None):
    return target.dequantize(**quantize_rows(rows, target, importance))[:, : rows.shape[1]]


def to_nearest(rows, target):
    """Spreads the codes over each group's range, with exact scales and no search."""
    groups = functional.pad(rows, (0, -rows.shape[1] % 32)).view(len(rows), -1, 32)
    low, high = groups.aminmax(dim=2, keepdim=True)
    if not target.asymmetric:
        low = -(high := torch.maximum(high, -low))
    step = (high - low) / STEPS[target.name]
    return (((groups - low) / step).round() * step + low).flatten(1)[:, : rows.shape[1]]


@pytest.mark.parametrize("inputs", [33, 80, 576, 960])
def test_it_beats_rounding_to_the_nearest_at_any_width(target, inputs):
    rows = normal(300, inputs) * torch.logspace(-6, 3, 300)[:, None]
    for name, tensor in quantize_rows(rows, target, None).items():
        declared = target.tensors[name]
        assert tensor.shape == declared.shape([300], inputs)
        assert tensor.dtype == to_torch(declared.dtype)

    def error(approximate):
        return ((approximate - rows).norm(dim=1) / rows.norm(dim=1)).mean()

    assert error(rounded(rows, target)) < error(to_nearest(rows, target))


def test_the_weights_of_an_important_input_are_rounded_more_finely(target):
    rows, importance = normal(200, 128), torch.ones(128)
    importance[5::32] = 1000
    favoured, plain = (rounded(rows, target, each) - rows for each in (importance, None))
    assert favoured[:, 5::32].norm() < 0.6 * plain[:, 5::32].norm()
    assert favoured.norm() < 1.3 * plain.norm()


@pytest.mark.parametrize("importance", [None, torch.zeros(64), torch.eye(64)[3] * 1e30])
def test_rows_with_nothing_to_fit_stay_close(target, importance):
    zeros, ones = torch.zeros(64), torch.ones(64)
    rows = torch.stack([zeros, ones, -3 * ones, 1e4 * torch.eye(64)[40], 5 + normal(64).abs()])
    errors = (rounded(rows, target, importance) - rows).abs().amax(1)
    assert (errors <= 2 * rows.abs().amax(1) / STEPS[target.name]).all()


def test_a_row_does_not_depend_on_the_others_and_is_left_unchanged(target):
    rows, importance = normal(300, 576), normal(576).exp()
    together = quantize_rows(rows, target, importance)
    assert torch.equal(rows, normal(300, 576))
    for name, alone in quantize_rows(rows[-3:], target, importance).items():
        assert torch.equal(alone, together[name][-3:])
