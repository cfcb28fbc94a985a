"""The type that describes a plugin op. schemas.py lists the ops themselves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mbuild_plugins.panels import Layout


@dataclass(frozen=True)
class Schema:
    """The fixed signature of one op.

    A node's inputs are its activations, then its weights, then the step inputs that it reads.
    """

    name: str
    activations: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    step: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ("out",)
    attributes: dict[str, type[int] | type[float]] = field(default_factory=dict)
    in_panels: dict[str, Layout] = field(default_factory=dict)
    """The layout of each weight that is stored in panels. The others are stored row by row."""
    reference: Callable[..., Any] | None = None
    """Computes the op in float32 torch, from its inputs in order and its attributes by name.

    It is None for an op that needs more than its inputs, such as the KV cache or other ranks.
    """

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.activations, *self.weights, *self.step)
