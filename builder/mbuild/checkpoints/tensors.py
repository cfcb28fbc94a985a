"""Finds a module's stored tensors, checks their types and shapes, and reads them into torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mbuild_plugins.dtypes import to_torch
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

Shape = tuple[int, ...]
FLOATS = ("BF16", "F16", "F32")
SCALAR_SHAPES: list[Shape] = [(), (1,), (1, 1)]


class ShapeError(MbuildError):
    """A stored tensor does not have the shape that the config calls for."""


@dataclass(frozen=True)
class ModuleTensors:
    """The tensors of one stored module, by their suffixes, such as `weight_scale`."""

    module: str
    tensors: Mapping[str, StoredTensor]
    """Tensors by their whole names. Those of other modules may be among them."""
    model: str
    config_file: str
    taken: set[str] = field(default_factory=set, init=False)
    """The whole names of the tensors that `take` has returned."""

    def find(self, *suffixes: str) -> StoredTensor | None:
        name = self._first_name(suffixes)
        return self.tensors[name] if name else None

    def take(
        self, suffixes: Sequence[str], shapes: Sequence[Shape], dtypes: Sequence[str]
    ) -> StoredTensor:
        """Returns the tensor with the first of these suffixes that is stored."""
        if (name := self._first_name(suffixes)) is None:
            wanted = " or ".join(f"{self.module}.{suffix}" for suffix in suffixes)
            raise MbuildError(f"the tensor {wanted} is missing from {self.model}")
        tensor = self.tensors[name]
        where = describe(tensor)
        if tensor.dtype not in dtypes:
            raise MbuildError(f"{where} is {tensor.dtype}, and must be one of {', '.join(dtypes)}")
        if tensor.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise ShapeError(
                f"{where} has the shape {list(tensor.shape)}, where {self.config_file} "
                f"calls for {wanted}"
            )
        self.taken.add(name)
        return tensor

    def _first_name(self, suffixes: Sequence[str]) -> str | None:
        names = (f"{self.module}.{suffix}" for suffix in suffixes)
        return next((name for name in names if name in self.tensors), None)


def describe(tensor: StoredTensor) -> str:
    return f"the tensor {tensor.name} in {tensor.path}"


def read_tensor(stored: StoredTensor, first: int = 0, rows: int | None = None) -> Tensor:
    data = torch.from_numpy(stored.read(first, rows))
    return _finite(stored, data.view(to_torch(stored.dtype)).view(-1, *stored.shape[1:]))


def read_columns(stored: StoredTensor, first: int, columns: int) -> Tensor:
    data = torch.from_numpy(stored.read_columns(first, columns))
    return _finite(stored, data.view(to_torch(stored.dtype)))


def read_positive(stored: StoredTensor) -> Tensor:
    """Reads a single scale as float32, with the shape [1]."""
    scale = read_tensor(stored).float().flatten()
    if scale <= 0:
        raise MbuildError(f"the scale {stored.name} is not positive")
    return scale


def _finite(stored: StoredTensor, values: Tensor) -> Tensor:
    if stored.dtype == "F8_E4M3":  # torch cannot reduce this type
        finite = bool((values.view(torch.uint8) & 0x7F).max() < 0x7F)
    else:
        finite = stored.dtype not in FLOATS or all(each.isfinite() for each in values.aminmax())
    if not finite:
        raise MbuildError(f"{describe(stored)} holds NaN or infinity")
    return values
