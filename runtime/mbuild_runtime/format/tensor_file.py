"""Safetensors files, read and written a piece at a time.

The safetensors library cannot read a slab of rows in bounded memory. Its `mmap` back end fails on a
file that is larger than the machine's memory, and its `pread` back end reads a whole tensor for
each slice of it.
"""

import hashlib
import json
import math
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.dtypes import DTYPES
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.utils.json_file import refuse_lfs_pointer

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CACHE_LINE = 64


@dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bytes


@dataclass(frozen=True)
class StoredTensor(TensorType):
    name: str
    path: Path
    offset: int

    def read(self, first_row: int = 0, rows: int | None = None) -> NDArray[np.uint8]:
        row_bytes = self.nbytes // (self.shape[0] if self.shape else 1)
        count = self.nbytes if rows is None else rows * row_bytes
        return np.fromfile(self.path, np.uint8, count, offset=self.offset + first_row * row_bytes)

    def read_columns(self, first: int, columns: int) -> NDArray[np.uint8]:
        """Returns the bytes of some columns of a matrix, with a row for each of its rows."""
        rows, size = self.shape[0], DTYPES[self.dtype].bytes
        if columns == self.shape[1]:
            return self.read().reshape(rows, -1)
        data, row_bytes = np.empty((rows, columns * size), np.uint8), self.nbytes // rows
        with self.path.open("rb", buffering=0) as file:
            for n, row in enumerate(data):
                offset = self.offset + n * row_bytes + first * size
                if os.preadv(file.fileno(), [row.data], offset) != row.nbytes:
                    raise MbuildError(f"{self.path} was cut off while it was being read")
        return data


class TensorFile:
    """A safetensors file. Opening it reads the header, and checks that against its size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > _MAX_HEADER_BYTES:
                raise MbuildError(f"{path} is not a safetensors file")
            if size < 8 + length:
                raise MbuildError(f"{path} is cut off inside its header, at {size:,} bytes")
            file.seek(8)
            header = file.read(length)
        self.header_sha256 = hashlib.sha256(header).hexdigest()
        try:
            entries = json.loads(header)
            entries.pop("__metadata__", None)
            self.tensors = {name: self._tensor(name, e, 8 + length) for name, e in entries.items()}
            needed = 8 + length + max((e["data_offsets"][1] for e in entries.values()), default=0)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise MbuildError(f"{path} has a damaged safetensors header") from None
        if size < needed:
            raise MbuildError(f"{path} is cut off: it has {size:,} bytes of {needed:,}")

    def _tensor(self, name: str, entry: dict[str, Any], data_start: int) -> StoredTensor:
        begin, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensor = StoredTensor(entry["dtype"], shape, name, self.path, data_start + begin)
        # An unknown dtype is refused only where the tensor is used, which gives a better error.
        if begin < 0 or (tensor.dtype in DTYPES and tensor.nbytes != end - begin):
            raise ValueError(name)
        return tensor

    def map(self) -> dict[str, NDArray[np.uint8]]:
        """Returns every tensor's bytes. The mapping lasts as long as any of the arrays."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with suppress(OSError):  # a kernel may be built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        return {
            name: np.frombuffer(memory, np.uint8, tensor.nbytes, tensor.offset)
            for name, tensor in self.tensors.items()
        }


class TensorWriter:
    """Fills the tensors of a new file in any order, each from its start to its end."""

    def __init__(self, file: BinaryIO, types: Mapping[str, TensorType]) -> None:
        # The format allows no gaps, so tensors that keep the next one aligned go first.
        names = sorted(types, key=lambda name: types[name].nbytes % _CACHE_LINE != 0)
        entries, end = {}, 0
        self._spans: dict[str, tuple[int, int]] = {}
        for name in names:
            span = self._spans[name] = (end, end := end + types[name].nbytes)
            entries[name] = {
                "dtype": types[name].dtype,
                "shape": types[name].shape,
                "data_offsets": span,
            }
        header = json.dumps(entries).encode()
        header += b" " * (-(8 + len(header)) % mmap.PAGESIZE)
        file.write(len(header).to_bytes(8, "little") + header)
        self._file, self._data_start = file, 8 + len(header)

    def append(self, name: str, data: NDArray[np.uint8]) -> None:
        position, end = self._spans[name]
        assert position + data.nbytes <= end, f"{name} is longer than its declared shape"
        self._file.seek(self._data_start + position)
        self._file.write(data.data)
        self._spans[name] = (position + data.nbytes, end)

    def check_complete(self) -> None:
        short = [name for name, (position, end) in self._spans.items() if position != end]
        assert not short, f"{short[0]} is shorter than its declared shape"
