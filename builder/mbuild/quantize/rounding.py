"""Rounds rows of weights to int4 or int8, with a search for each group's scale.

A group's scale is one byte, which counts multiples of the row's `output_scale`. The search
minimizes the squared error of the weights, each weighted by the importance of its input.

The arithmetic is elementwise, and sums have a fixed order. So a row's result depends neither on the
other rows, nor on the CPU or the number of threads, and `mbuild verify` can repeat it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mbuild_plugins.weight_formats.grouped import CODES, GroupedFormat

_CHUNK_ELEMENTS = 2**17
"""The search passes over this many weights at a time, so that they stay in the CPU's cache."""
_LARGEST_SCALE = 240
"""The scale of a row's widest group before the search, which may raise it up to 255."""
_MIN_IMPORTANCE = 1e-4
"""The floor of an importance, relative to its group's largest. It keeps the fit stable."""
_TINY = 1e-30

_INT4_GRIDS = ((-0.2, 0), (0.4, 0.33), (0.4, -0.33))
"""Each candidate spreads a group's range over 15 steps plus the first number, and shifts it by the
second."""
_INT4_MAX = 15
_MAX_ZERO_POINT = 16
"""GPU kernels subtract the zero point in BF16, which is exact up to here."""
_INT8_MAX = 127
_INT8_CANDIDATES = 4


def quantize_rows(
    rows: Tensor, target: GroupedFormat, importance: Tensor | None
) -> dict[str, Tensor]:
    """Returns the rows of each tensor of `formats.INT4` or `formats.INT8`.

    `importance` has a value for each input. Without it, all inputs count the same.
    """
    inputs, size = rows.shape[1], target.group_size
    chunks = torch.split(rows, max(1, _CHUNK_ELEMENTS // inputs))
    weighting = _weighting(torch.ones(inputs) if importance is None else importance, size)
    weighting = weighting.repeat(1, len(chunks[0]), 1)  # broadcasting it is slower
    search = _search_int4 if target.codes == "int4" else _search_int8
    found = [search(_in_groups(chunk, size), weighting[:, : len(chunk)]) for chunk in chunks]
    tensors = {name: torch.cat([each[name] for each in found]) for name in target.tensors}
    _, columns = target.tensors["weight"].shape([len(rows)], inputs)
    return tensors | {"weight": tensors["weight"].flatten(1)[:, :columns]}


def _weighting(importance: Tensor, group_size: int) -> Tensor:
    """Returns each input's share of its group's importance. Padding has none."""
    shares = _in_groups(importance[None] + _TINY, group_size)
    shares = (shares / shares.amax(0)).clamp(min=_MIN_IMPORTANCE) * (shares > 0)
    return shares / _sum_groups(shares.clone())


def _search_int4(weights: Tensor, weighting: Tensor) -> dict[str, Tensor]:
    """Rounds each group on several grids, and fits a scale and a zero point to each result."""
    low, high = weights.amin(0).clamp(max=0), weights.amax(0).clamp(min=0)
    output_scale = _output_scale((high - low) / _INT4_MAX)
    span = (high - low).clamp(min=_TINY)
    position = (weights - (low + high) / 2).div_(span)  # from -0.5 to 0.5
    codes, weighted = torch.empty_like(weights), torch.empty_like(weights)
    mean_position = _sum_groups(torch.mul(position, weighting, out=codes)).clone()

    moments = torch.empty(3, len(_INT4_GRIDS), *span.shape)
    for n, (stretch, shift) in enumerate(_INT4_GRIDS):
        torch.mul(position, _INT4_MAX + stretch, out=codes)
        codes.add_(_INT4_MAX / 2 + shift).round_().clamp_(0, _INT4_MAX)
        torch.mul(codes, weighting, out=weighted)
        moments[0, n] = _sum_groups(codes.mul_(weighted))
        moments[1, n] = _sum_groups(torch.mul(weighted, position, out=codes))
        moments[2, n] = _sum_groups(weighted)
    mean_square_code, mean_product, mean_code = moments

    mean = (mean_position * span + (low + high) / 2) / output_scale
    span = span / output_scale
    variance = (mean_square_code - mean_code * mean_code).clamp_(min=0)
    covariance = (mean_product - mean_code * mean_position).mul_(span)
    scale, zero_point = _best_fit(mean, span, mean_code, variance, covariance)
    codes = weights.div_(scale * output_scale).add_(zero_point).round_().clamp_(0, _INT4_MAX)
    stored = _stored(codes[1::2].mul_(16).add_(codes[0::2]), scale, output_scale)
    return stored | {"zero_point": (zero_point * CODES["int4"].zero_point_steps).byte()}


def _best_fit(
    mean: Tensor, span: Tensor, mean_code: Tensor, variance: Tensor, covariance: Tensor
) -> tuple[Tensor, Tensor]:
    """Fits each candidate's codes by least squares, and returns the best scale and zero point.

    `mean` and `span` describe the weights, in units of the row's output scale. `variance` is the
    codes', and `covariance` is between codes and weights. The last three have a candidate axis.
    """
    steps = CODES["int4"].zero_point_steps

    def zero_point_for(scale: Tensor) -> Tensor:
        exact = (mean_code - mean / scale).clamp_(0, _MAX_ZERO_POINT)
        return exact.mul_(steps).round_().mul_(1 / steps)

    # Where all codes are equal, the small terms keep the scale that covers the range.
    scale = (covariance + 1e-3 * span / _INT4_MAX).div_(variance + 1e-3)
    offset = mean_code - zero_point_for(scale.clamp_(min=1))
    scale = (covariance + offset * mean).div_(variance + offset * offset + _TINY)
    zero_point = zero_point_for(scale.round_().clamp_(1, 255))
    bias = scale * (mean_code - zero_point) - mean
    error = scale * (scale * variance - 2 * covariance) + bias * bias  # less a constant
    best = error.min(0, keepdim=True).indices
    return scale.gather(0, best)[0], zero_point.gather(0, best)[0]


def _search_int8(weights: Tensor, weighting: Tensor) -> dict[str, Tensor]:
    """Tries each group's smallest scales that clip nothing."""
    steps = weights.abs().amax(0) / _INT8_MAX
    output_scale = _output_scale(steps)
    weights, smallest = weights.div_(output_scale), (steps / output_scale).ceil().clamp(min=1)

    errors, error = torch.empty(_INT8_CANDIDATES, *smallest.shape), torch.empty_like(weights)
    for n in range(_INT8_CANDIDATES):
        torch.div(weights, smallest + n, out=error).round_().mul_(smallest + n).sub_(weights)
        errors[n] = _sum_groups(error.mul_(error).mul_(weighting))
    scale = smallest + errors.min(0).indices
    return _stored(weights.div_(scale).round_().add_(CODES["int8"].middle), scale, output_scale)


def _output_scale(group_scales: Tensor) -> Tensor:
    return (group_scales.amax(1, keepdim=True) / _LARGEST_SCALE).clamp(min=_TINY)


def _stored(codes: Tensor, scale: Tensor, output_scale: Tensor) -> dict[str, Tensor]:
    weight = codes.int().byte().flatten(1).T.contiguous().view(*scale.shape, -1)
    return {"weight": weight, "scale": scale.byte(), "output_scale": output_scale[:, 0]}


def _in_groups(rows: Tensor, group_size: int) -> Tensor:
    """Returns float32 [group_size, rows, groups], with zeros after the end of a short group."""
    padded = functional.pad(rows, (0, -rows.shape[1] % group_size))
    return padded.reshape(-1, group_size).T.contiguous().view(group_size, len(rows), -1).float()


def _sum_groups(values: Tensor) -> Tensor:
    """Sums over the first axis, whose length is a power of two. It overwrites `values`."""
    while half := values.shape[0] // 2:
        values = values[:half].add_(values[half:])
    return values[0]
