"""A step program: the plugin graph as a list of ops over a few reused buffers."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from mbuild_runtime.format.manifest import DECODER
from mbuild_runtime.format.tensor_file import TensorType


@dataclass(frozen=True)
class Buffer:
    dtype: str
    width: int
    per_sample: bool
    """It has a row for each sampled row of a step, instead of for each token.

    In the encoder: for each cell, instead of for each patch.
    """


@dataclass(frozen=True)
class Instruction:
    op: str
    buffers: list[int]
    """The activations that it reads, then those that it writes, in its schema's order."""
    weights: list[str]
    attributes: dict[str, float]
    outputs: list[str]
    """The graph's names for what it writes, by which `verify` finds each layer's result."""

    def written(self) -> list[tuple[str, int]]:
        return list(zip(self.outputs, self.buffers[-len(self.outputs) :], strict=True))


@dataclass(frozen=True)
class Program:
    buffers: list[Buffer]
    weights: dict[str, TensorType]
    """As the graph has them, whatever the layout in which they are stored."""
    instructions: list[Instruction]
    inputs: dict[str, int]
    """The buffers that the caller fills, by their names in the graph."""
    result: int

    def gemm_flops(self, instruction: Instruction, rows: int) -> int:
        """0 for any other op."""
        weights = (self.weights[name].shape for name in instruction.weights)
        return sum(2 * rows * math.prod(shape) for shape in weights if len(shape) == 2)

    def write(self, folder: Path, graph: str) -> None:
        (folder / f"{graph}.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path, graph: str = DECODER) -> Self:
        content = json.loads((folder / f"{graph}.json").read_bytes())
        return cls(
            [Buffer(**buffer) for buffer in content["buffers"]],
            {n: TensorType(w["dtype"], tuple(w["shape"])) for n, w in content["weights"].items()},
            [Instruction(**instruction) for instruction in content["instructions"]],
            content["inputs"],
            content["result"],
        )
