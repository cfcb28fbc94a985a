"""Describes kernel launches as data.

The builder stores every launch in the target, with symbols in place of addresses. The executors and
the TensorRT plugins give the symbols their values.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mbuild_plugins.dtypes import DTYPES

ALIGNMENT = 256
MAX_SEQUENCES = 1024
MAX_MULTIPROCESSORS = 256
"""Workspaces are sized for this many SMs."""
SAMPLING_CHUNK = 1024
"""How many tokens one program of a sampling kernel takes."""
Values = Mapping[str, int]
"""Each symbol's value: an address or a count."""


@dataclass(frozen=True)
class Array:
    """A dense row-major array in device memory, aligned to 16 bytes."""

    address: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bytes


class Arena:
    """Allocates arrays from `address` upwards. An arena at address 0 only measures their size."""

    def __init__(self, address: int = 0) -> None:
        self.address, self.used = address, 0

    def take(self, dtype: str, *shape: int) -> Array:
        array = Array(self.address + self.used, dtype, shape)
        self.used += ceil_div(array.nbytes, ALIGNMENT) * ALIGNMENT
        return array


class Symbol(NamedTuple):
    """A number that only the running engine knows: `values[name] * times // per + offset`."""

    name: str
    offset: int = 0
    times: int = 1
    per: int = 1

    def value(self, values: Values) -> int:
        return values[self.name] * self.times // self.per + self.offset


Argument = int | float | Symbol


@dataclass(frozen=True)
class Kernel:
    """A Triton function with its compile-time settings. Each one becomes a cubin."""

    function: str
    """The function, as module.name under `kernels`."""
    parameters: tuple[tuple[str, str], ...]
    """Argument names and Triton types, in order. A type ends in :16 if 16 divides the value."""
    constants: tuple[tuple[str, int | str | None], ...]
    """Compile-time arguments. A string that is the name of a Triton type becomes that type."""
    warps: int
    stages: int
    blocks_per_sm: int | None = None
    """If set, registers and shared memory are sized so that an SM holds exactly this many blocks.
    """

    @cached_property
    def key(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return f"{self.function.partition('.')[2]}-{digest[:12]}"

    @cached_property
    def overlaps(self) -> bool:
        """Whether it may start before the previous kernel ends: see kernels/overlap.py."""
        return bool(dict(self.constants).get("OVERLAP"))


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int | Symbol, ...]
    arguments: tuple[Argument, ...]

    def blocks(self, values: Values) -> list[int]:
        """Returns the grid's three sizes."""
        sizes = [max(n.value(values), 1) if isinstance(n, Symbol) else n for n in self.grid]
        return [*sizes, 1, 1][:3]


@dataclass(frozen=True)
class Tactic:
    """One way to run an op at one shape."""

    name: str
    launches: tuple[Launch, ...]
    workspace: int = 0
    splits: int = 1
    """The split-K factor. Above 1, the last launch only adds up the partial sums, which are at the
    start of the workspace.
    """
    tiles: int = 0
    blocks_per_sm: int = 1
    tile_seconds: float = 0.0
    other_seconds: float = 0.0

    def wave_use(self, multiprocessors: int) -> float:
        """Returns the fraction of its waves' thread blocks that have a tile to compute."""
        wave = multiprocessors * self.blocks_per_sm
        return self.tiles / (ceil_div(self.tiles, wave) * wave)

    def estimate(self, multiprocessors: int) -> float:
        """Estimates its seconds by the wave model: the SM with the most tiles finishes last."""
        return ceil_div(self.tiles, multiprocessors) * self.tile_seconds + self.other_seconds


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """Rounds `size` up to a power of two."""
    return 1 << (size - 1).bit_length()
