"""The type that describes how a linear layer's weight is stored.

The runtime imports every format, so a format's module imports torch only inside its functions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from mbuild_plugins.panels import Layout
from mbuild_plugins.schema import Schema

if TYPE_CHECKING:
    from torch import Tensor

Axis = Literal["outputs", "inputs", "all_inputs", "projections"]
"""`all_inputs` has one element. A layer may stack several projections, such as Q, K and V."""
EXPERT_STACKS = ("gate_up", "down")
"""[experts * 2 * size, hidden], each expert's gate before its up, and [experts * hidden, size]."""


@dataclass(frozen=True, kw_only=True)
class WeightTensor:
    """One of a format's tensors. Under tensor parallelism it is split along the layer's axis."""

    dtype: str
    axes: tuple[Axis, ...]
    checkpoint_names: tuple[str, ...] = ()
    """The suffixes under which checkpoints store it, if they store it just as the engine does."""
    layout: Layout | None = None
    """How the engine stores it in panels. Without a layout it is stored row by row."""
    group_size: int = 1
    """How many inputs share one of its elements."""

    def shape(self, outputs: Sequence[int], inputs: int) -> tuple[int, ...]:
        """`outputs` has the number of outputs of each stacked projection."""
        sizes = {
            "outputs": sum(outputs),
            "inputs": math.ceil(inputs / self.group_size),
            "all_inputs": 1,
            "projections": len(outputs),
        }
        return tuple(sizes[axis] for axis in self.axes)


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    name: str
    """The name that manifests and `--quantize` use."""
    op_name: str
    """The name of the plugin op that multiplies by such a weight."""
    tensors: dict[str, WeightTensor]
    """The tensors by name, in the order in which the op takes them. "weight" comes first."""
    attributes: dict[str, int] = field(default_factory=dict)
    """The op's attributes, which tell apart the formats that share one op."""
    dequantize: Callable[..., "Tensor"]
    """Given the tensors, returns the float32 weight [outputs, inputs]."""
    quantize: Callable[["Tensor"], dict[str, "Tensor"]] | None = None
    """Given some rows of a weight, returns those rows of each tensor. `--quantize` needs it."""

    @cached_property
    def gemm(self) -> Schema:
        return Schema(
            self.op_name,
            ("x",),
            tuple(self.tensors),
            attributes=dict.fromkeys(self.attributes, int),
            in_panels={name: each.layout for name, each in self.tensors.items() if each.layout},
            reference=self.multiply,
        )

    @cached_property
    def experts(self) -> Schema:
        """The op for a mixture of experts. Each of its weights stacks those of every expert."""
        roles = [(f"{stack}_{name}", name) for stack in EXPERT_STACKS for name in self.tensors]
        in_panels = self.gemm.in_panels
        return Schema(
            self.op_name.replace("Gemm", "Experts"),
            ("x", "router_logits"),
            tuple(role for role, _ in roles),
            attributes=self.gemm.attributes
            | {"chosen": int, "expert_size": int, "routed_scale": float},
            in_panels={role: in_panels[name] for role, name in roles if name in in_panels},
            reference=self.mix_experts,
        )

    @property
    def input_multiple(self) -> int:
        """A rank's share of the inputs must be a multiple of this, so that no group is split."""
        return math.lcm(*(tensor.group_size for tensor in self.tensors.values()))

    def multiply(self, x: "Tensor", *tensors: "Tensor", **named: object) -> "Tensor":
        """The reference for the format's GEMM, with activations left unquantized."""
        weight = self.dequantize(*tensors, **named)
        return x @ weight[:, : x.shape[1]].T  # an odd number of inputs leaves half a byte unused

    def mix_experts(self, *inputs: "Tensor", **attributes: Any) -> "Tensor":
        """The reference for the format's experts."""
        from mbuild_plugins import reference  # imported on demand, as it needs torch

        return reference.experts(self.multiply, *inputs, **attributes)
