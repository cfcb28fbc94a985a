"""A launcher's input (`OpCall`), and the classes with which it describes launches."""

from collections.abc import Mapping
from dataclasses import dataclass

from mbuild_plugins.dtypes import DTYPES
from mbuild_plugins.gpu.launch import Arena, Argument, Kernel, Launch, Symbol
from mbuild_plugins.gpu.skus import Sku


@dataclass(frozen=True)
class Tensor:
    address: Symbol
    dtype: str
    shape: tuple[int, ...] = ()

    @classmethod
    def named(cls, name: str, dtype: str, *shape: int) -> "Tensor":
        return cls(Symbol(name), dtype, shape)


class Width(int):
    """An integer argument. If it is a multiple of 16, the kernel is compiled to assume so."""


class Workspace:
    """Scratch memory, which lasts until the next op has run."""

    def __init__(self) -> None:
        self._arena = Arena()

    def take(self, dtype: str, *shape: int) -> Tensor:
        return Tensor(Symbol("workspace", self._arena.take(dtype, *shape).address), dtype, shape)

    @property
    def used(self) -> int:
        return self._arena.used


@dataclass(frozen=True)
class TargetConfig:
    """The GPU and KV cache layout that every launch of one target shares."""

    sku: Sku
    kv_dtype: str
    layers_per_group: int

    def triton_type(self, dtype: str) -> str:
        """Triton has no FP8 type before sm89, so there FP8 is passed as bytes."""
        as_bytes = dtype == "F8_E4M3" and not self.sku.architecture.fp8
        return "u8" if as_bytes else DTYPES[dtype].triton

    def launch(
        self,
        function: str,
        grid: tuple[int | Symbol, ...],
        *,
        warps: int = 4,
        stages: int = 1,
        blocks_per_sm: int | None = None,
        **given: Tensor | Symbol | float | str | None,
    ) -> Launch:
        """Describes one launch. `given` must follow the order of the kernel's parameters.

        Upper-case names, strings and None are compile-time constants.
        """
        parameters, constants = [], []
        arguments: list[Argument] = []
        for name, value in given.items():
            if value is None or isinstance(value, str) or name.isupper():
                assert isinstance(value, int | str | None), name
                constants.append((name, value))
            elif isinstance(value, Tensor):
                parameters.append((name, f"*{self.triton_type(value.dtype)}:16"))
                arguments.append(value.address)
            else:
                aligned = ":16" if isinstance(value, Width) and value % 16 == 0 else ""
                parameters.append((name, "fp32" if isinstance(value, float) else f"i32{aligned}"))
                arguments.append(value)
        kernel = Kernel(function, tuple(parameters), tuple(constants), warps, stages, blocks_per_sm)
        return Launch(kernel, grid, tuple(arguments))


@dataclass(frozen=True)
class OpCall:
    """One op at one shape."""

    config: TargetConfig
    """The target that is being built."""
    tensors: Mapping[str, Tensor]
    """Its activations, weights and outputs, by their names in the op's schema."""
    attributes: Mapping[str, float]
    decoding: bool = False
    """Whether every sequence of the step has exactly one token."""

    @property
    def overlap(self) -> bool:
        return self.config.sku.architecture.overlaps_launches

    @property
    def stored_scales(self) -> int:
        return self.tensors["input_scale"].shape[0] if "input_scale" in self.tensors else 0


PARTIAL_SUMS = {"partial_sums": Tensor.named("partial_sums", "F32"), "splits": Symbol("splits")}
"""The arguments of a kernel that can add up the splits of the GEMM before it."""
