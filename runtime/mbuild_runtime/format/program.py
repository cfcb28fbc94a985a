"""A program: the plugin graph as a list of instructions over a few reused buffers."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from mbuild_plugins.panels import NIBBLE_CODES, SCALES, Layout
from mbuild_plugins.schemas import SCHEMAS
from mbuild_runtime.format.manifest import DECODER
from mbuild_runtime.format.tensor_file import TensorType


@dataclass(frozen=True)
class Buffer:
    """A matrix of activations, whose number of rows follows the step."""

    dtype: str
    width: int
    per_sample: bool
    """Whether it has a row for each sampled token, instead of one for each token.

    In the encoder, that is a row for each cell instead of one for each patch.
    """


@dataclass(frozen=True)
class Instruction:
    """One plugin node."""

    op: str
    buffers: list[int]
    """The buffers that it reads, then those that it writes, in its schema's order."""
    weights: list[str]
    attributes: dict[str, int | float]
    outputs: list[str]
    """The graph's names for what it writes, by which `verify` finds each layer's result."""

    def written(self) -> list[tuple[str, int]]:
        """Returns the name and the buffer of each output."""
        return list(zip(self.outputs, self.buffers[-len(self.outputs) :], strict=True))

    def weights_in_panels(self) -> dict[str, Layout]:
        schema = SCHEMAS[self.op]
        names = dict(zip(schema.weights, self.weights, strict=True))
        return {names[role]: layout for role, layout in schema.in_panels.items()}


@dataclass(frozen=True)
class Program:
    buffers: list[Buffer]
    weights: dict[str, TensorType]
    """Each weight's type as the graph has it, whatever the layout in which it is stored."""
    instructions: list[Instruction]
    inputs: dict[str, int]
    """The buffers that the caller fills, by their names in the graph."""
    outputs: dict[str, int]
    """The buffers that the caller reads, by their names in the graph."""

    @property
    def result(self) -> int:
        """The buffer of the first output, which is the logits or the image embeddings."""
        return next(iter(self.outputs.values()))

    def weights_in_panels(self) -> dict[str, Layout]:
        return dict(pair for each in self.instructions for pair in each.weights_in_panels().items())

    def gemm_flops(self, instruction: Instruction, rows: int) -> int:
        """Returns a GEMM's arithmetic, and 0 for an instruction that has no weight matrix."""
        return sum(
            2 * rows * math.prod(self.weights[name].shape) * (2 if layout == NIBBLE_CODES else 1)
            for name, layout in instruction.weights_in_panels().items()
            if layout != SCALES
        )

    def write(self, folder: Path, graph: str) -> None:
        (folder / f"{graph}.json").write_bytes(msgspec.json.encode(self))

    @classmethod
    def read(cls, folder: Path, graph: str = DECODER) -> Self:
        content = json.loads((folder / f"{graph}.json").read_bytes())
        if "result" in content:  # a version 1 target has one output, which it does not name
            [name] = content["instructions"][-1]["outputs"]
            content["outputs"] = {name: content["result"]}
        return msgspec.convert(content, cls)
