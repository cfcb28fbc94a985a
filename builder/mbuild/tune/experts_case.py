"""Builds test cases for a mixture of experts, whose tokens choose their experts at random."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from mbuild.tune.cases import Case, format_of, noise, random_weight
from mbuild_plugins import reference, schemas
from mbuild_plugins.weight_formats.base import EXPERT_STACKS, WeightFormat
from mbuild_runtime.format.launches import Op

_FP8_ROUNDING = 0.03
"""The relative error that W8A8 adds, by rounding the rows between an expert's two GEMMs.

The reference cannot repeat that rounding, since the last bits of a sum decide it.
"""


def experts_case(op: Op, rows: int) -> Case:
    hidden, experts = op.buffers["x"].width, op.buffers["router_logits"].width
    size, chosen = int(op.attributes["expert_size"]), int(op.attributes["chosen"])
    weight_format, weights = format_of(op), dict[str, Tensor]()
    for stack, shape in zip(EXPERT_STACKS, [(2 * size, hidden), (hidden, size)], strict=True):
        weights |= _stack(stack, weight_format, experts, *shape)
    x, logits = noise("BF16", rows, hidden), noise("F32", rows, experts)

    attributes: dict[str, Any] = {k: op.attributes[k] for k in schemas.EXPERTS[op.kind].attributes}
    mix = partial(weight_format.mix_experts, **attributes)
    rounded, w8a8 = x.float(), bool(op.attributes.get("quantize_input"))
    if w8a8:
        codes, scales = reference.quantize(rounded)
        rounded = codes.float() * scales
    offsets = torch.tensor([0, rows]).int()
    return Case(
        {"x": x, "router_logits": logits, "sequence_offsets": offsets} | weights,
        {"out": mix(rounded, logits, *weights.values())},
        {"sequences": 1},
        # Each timed run chooses other experts.
        turns=[{"router_logits": logits.roll(n, 1)} for n in range(0, experts, chosen)],
        allowance=_FP8_ROUNDING * w8a8,
    )


def _stack(
    stack: str, weight_format: WeightFormat, experts: int, outputs: int, inputs: int
) -> dict[str, Tensor]:
    """Makes one expert at a time, since a whole stack in float32 would take gigabytes."""
    each = [random_weight(weight_format, outputs, inputs) for _ in range(experts)]
    return {f"{stack}_{role}": torch.cat([one[role] for one in each]) for role in each[0]}
