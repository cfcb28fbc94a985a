"""A kernel launch as data. The builder compiles the kernels that launchers name, and the
executors and TensorRT plugins submit the same launches.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from mbuild_plugins.gpu.skus import Sku

ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4, "I32": 4, "I64": 8}
ALIGNMENT = 256
_TRITON_TYPES = {"BF16": "bf16", "F32": "fp32", "I32": "i32", "I64": "i64"}


@dataclass(frozen=True)
class Array:
    """Dense and row-major, in device memory, at a multiple of 16 bytes."""

    address: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Arena:
    """Hands out arrays from `address` on. From address 0, it measures what they need."""

    def __init__(self, address: int = 0) -> None:
        self.address, self.used = address, 0

    def take(self, dtype: str, *shape: int) -> Array:
        array = Array(self.address + self.used, dtype, shape)
        self.used += ceil_div(array.nbytes, ALIGNMENT) * ALIGNMENT
        return array


class Width(int):
    """An argument that the kernel is specialised on, if it is a multiple of 16."""


@dataclass(frozen=True)
class Kernel:
    """What one cubin is compiled from."""

    function: str
    """As module.name, under `kernels`."""
    parameters: tuple[tuple[str, str], ...]
    """Names and Triton types, in the function's order. A type ends in :16 if 16 divides it."""
    constants: tuple[tuple[str, int | str | None], ...]
    """A string names a Triton type."""
    warps: int
    stages: int

    @cached_property
    def key(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()
        return f"{self.function.partition('.')[2]}-{digest[:12]}"


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: tuple[int | float, ...]


@dataclass(frozen=True)
class Setup:
    """What every launch of one engine has in common."""

    sku: Sku
    kv_dtype: str
    layers_per_group: int

    def triton_type(self, dtype: str) -> str:
        return _TRITON_TYPES.get(dtype) or ("fp8e4nv" if self.sku.architecture.fp8 else "u8")

    def launch(
        self,
        function: str,
        grid: tuple[int, ...],
        *,
        warps: int = 4,
        stages: int = 1,
        **given: Array | float | str | None,
    ) -> Launch:
        """Arguments come in the function's order. Capitals and None are compile-time constants."""
        parameters, arguments, constants = [], [], []
        for name, value in given.items():
            if value is None or isinstance(value, str) or name.isupper():
                assert not isinstance(value, Array | float), name
                constants.append((name, value))
            elif isinstance(value, Array):
                parameters.append((name, f"*{self.triton_type(value.dtype)}:16"))
                arguments.append(value.address)
            else:
                aligned = ":16" if isinstance(value, Width) and value % 16 == 0 else ""
                parameters.append((name, "fp32" if isinstance(value, float) else f"i32{aligned}"))
                arguments.append(value)  # type: ignore[arg-type]
        kernel = Kernel(function, tuple(parameters), tuple(constants), warps, stages)
        x, y, z = (*grid, 1, 1)[:3]
        return Launch(kernel, (x, y, z), tuple(arguments))


@dataclass(frozen=True)
class Call:
    """One plugin node in one step."""

    setup: Setup
    arrays: Mapping[str, Array]
    """Inputs and outputs, by their names in the op's schema."""
    attributes: Mapping[str, float]
    workspace: Arena
    """Scratch memory, which lasts until the node's launches have run."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()
