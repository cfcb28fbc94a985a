"""A step program: the plugin graph as a list of ops over a few reused buffers."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from mbuild_runtime.folder.tensor_file import TensorType

PROGRAM = "program.json"


@dataclass(frozen=True)
class Buffer:
    dtype: str
    width: int
    per_sample: bool
    """It has a row for each sampled row of a step, instead of for each token."""


@dataclass(frozen=True)
class Instruction:
    op: str
    buffers: list[int]
    """The activations that it reads, then those that it writes, in its schema's order."""
    weights: list[str]
    attributes: dict[str, float]
    outputs: list[str]
    """The graph's names for what it writes, by which `verify` finds each layer's result."""


@dataclass(frozen=True)
class Program:
    buffers: list[Buffer]
    weights: dict[str, TensorType]
    """As the graph has them, whatever the layout in which they are stored."""
    instructions: list[Instruction]
    logits: int
    """The buffer that holds the result."""

    def write(self, folder: Path) -> None:
        (folder / PROGRAM).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self:
        content = json.loads((folder / PROGRAM).read_bytes())
        return cls(
            [Buffer(**buffer) for buffer in content["buffers"]],
            {n: TensorType(w["dtype"], tuple(w["shape"])) for n, w in content["weights"].items()},
            [Instruction(**instruction) for instruction in content["instructions"]],
            content["logits"],
        )
