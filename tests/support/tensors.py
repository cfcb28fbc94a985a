"""Seeded tensors, and the tolerance of a BF16 result."""

import torch


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_bf16_close(ours, expected):
    """One BF16 rounding is 0.4% at worst. The floor is for sums that nearly cancel."""
    torch.testing.assert_close(ours.float(), expected, rtol=0.005, atol=0.002)
