"""Tells a near-tie in a router's choice of experts from a fault.

Where two experts score almost the same, rounding decides between them, and the two outputs then
differ by far more than rounding. So a reference takes the engine's choice in a near-tie.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mbuild_plugins.reference import choose_experts
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.utils.arrays import Floats


@dataclass(frozen=True)
class _Fault:
    layer: int
    token: int
    shortfall: float


class Routing:
    """The engine's choices of experts, and how one reference's have compared with them."""

    def __init__(self, router_logits: dict[int, Floats], chosen: int, limit: float) -> None:
        """`limit` is the widest near-tie, relative to the root mean square of a token's logits."""
        self._limit = limit
        self.engines_choices = {
            layer: choose_experts(torch.from_numpy(logits), chosen)
            for layer, logits in router_logits.items()
        }
        self._compared = self._near_ties = 0
        self._faults: list[_Fault] = []

    def follow(self, layer: int, logits: Tensor) -> Tensor:
        """Returns the choices for a reference with these logits: its own, except in a near-tie."""
        engines = self.engines_choices[layer]
        own = choose_experts(logits, engines.shape[1])
        last_own, last_engines = (logits.gather(1, each).amin(1) for each in (own, engines))
        shortfall = (last_own - last_engines) / logits.square().mean(1).sqrt().clamp(min=1e-30)
        near = shortfall <= self._limit
        self._compared += len(logits)
        self._near_ties += int((near & (own.sort().values != engines.sort().values).any(1)).sum())
        self._faults += [
            _Fault(layer, n, float(shortfall[n])) for n in torch.where(~near)[0].tolist()
        ]
        return torch.where(near.unsqueeze(1), engines, own)

    def check(self, reference: str) -> None:
        if self._faults:
            fault = self._faults[0]
            raise MbuildError(
                f"layer {fault.layer} sends token {fault.token} to an expert that {reference} "
                f"scores {fault.shortfall:.0%} below its own last choice. That is no near-tie, "
                f"for which the limit is {self._limit:.0%} of the logits' size"
            )

    def summary(self, reference: str) -> str:
        wider = f", and {len(self._faults):,} by more" if self._faults else ""
        return (
            f"routing: of {self._compared:,} choices, {self._near_ties:,} differ from those of "
            f"{reference} by a near-tie, in which it followed the engine{wider}"
        )
