"""Merges an adapter's tensors into one module's weight, in float32, a slab of rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mbuild.checkpoints.inventory import StoredModule
from mbuild.checkpoints.packings.base import Rows, StoredWeight
from mbuild.checkpoints.tensors import read_tensor
from mbuild.lora.edits import Edit
from mbuild_plugins.weight_formats.bf16 import BF16
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor

Reader = Callable[[StoredTensor], Tensor]
"""Returns the whole of one of the adapter's small tensors, in float32."""
_SLAB_ROWS = 512
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class RowOrder:
    """Says where the adapter holds each of the base's rows.

    Only the native layout interleaves the two halves of each head of Q and K.
    """

    head_dim: int = 0
    """This is 0 if the adapter's rows are in the base's order."""
    base_is_interleaved: bool = False

    def adapter_rows(self, first: int, count: int) -> Tensor:
        rows = torch.arange(first, first + count)
        if not self.head_dim:
            return rows
        channel, half = rows % self.head_dim, self.head_dim // 2
        if self.base_is_interleaved:
            return rows - channel + channel % 2 * half + channel // 2
        return rows - channel + channel % half * 2 + channel // half


def merged_module(base: StoredModule, edit: Edit, order: RowOrder, read: Reader) -> StoredModule:
    """Returns the module with the edit applied."""
    bias = base.bias and _merged_bias(base.bias, edit, order)
    if not edit.changes_weight:
        return replace(base, bias=bias)
    weight = _MergedWeight(
        name=base.weight.name,
        format=BF16,
        outputs=edit.replacement.shape[0] if edit.replacement else base.weight.outputs,
        inputs=base.weight.inputs,
        base=base.weight,
        edit=edit,
        order=order,
        read_whole=read,
    )
    return StoredModule(weight, bias)


@dataclass(frozen=True, kw_only=True)
class _MergedWeight(StoredWeight):
    base: StoredWeight
    edit: Edit
    order: RowOrder
    read_whole: Reader

    def read(self, first: int, count: int) -> Rows:
        rows = self._with_update(first, count)
        if stored := self.edit.tensors.get("magnitude"):
            magnitude = self.read_whole(stored).flatten()
            if "embedding_a" in self.edit.tensors:  # an embedding's outputs are its columns
                rows = rows / self._column_norms.clamp(min=_TINY) * magnitude
            else:
                own = magnitude[self.order.adapter_rows(first, count), None]
                rows = rows / rows.norm(dim=1, keepdim=True).clamp(min=_TINY) * own
        if not all(extreme.bfloat16().isfinite() for extreme in rows.aminmax()):
            raise MbuildError(f"merging the adapter's {self.edit.name} makes {self.name} overflow")
        return {"weight": rows}

    def _with_update(self, first: int, count: int) -> Tensor:
        tensors, index = self.edit.tensors, self.order.adapter_rows(first, count)
        if replacement := self.edit.replacement:
            low, high = int(index.min()), int(index.max()) + 1
            rows = read_tensor(replacement, low, high - low)[index - low].float()
            rows = rows.flatten(1) if self.inputs else rows
        else:
            rows = self.base.dequantized(first, count).float()
        if "tokens" in tensors:
            tokens = torch.tensor(self.edit.token_indices) - first
            inside = (tokens >= 0) & (tokens < count)
            rows = rows.index_copy(0, tokens[inside], self.read_whole(tensors["tokens"])[inside])
        if factors := lora_factors(self.edit, self.read_whole):
            b, a = factors
            rows = torch.addmm(rows, b[index], a, alpha=self.edit.scale)
        return rows

    @cached_property
    def _column_norms(self) -> Tensor:
        squares = torch.zeros(self.inputs, dtype=torch.float64)
        for first in range(0, self.outputs, _SLAB_ROWS):
            rows = self._with_update(first, min(_SLAB_ROWS, self.outputs - first))
            squares += rows.square().sum(0)
        return squares.sqrt().float()


def lora_factors(edit: Edit, read: Reader) -> tuple[Tensor, Tensor] | None:
    """Returns the matrices [outputs, rank] and [rank, inputs], if the edit has any."""
    tensors = edit.tensors
    if "a" in tensors:
        return read(tensors["b"]).flatten(1), read(tensors["a"]).flatten(1)
    if "embedding_a" in tensors:
        return read(tensors["embedding_a"]).T, read(tensors["embedding_b"]).T
    return None


@dataclass(frozen=True)
class _VectorInMemory(StoredTensor):
    data: bytes

    def read(self, first_row: int = 0, rows: int | None = None) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.float32)[first_row:][:rows].copy().view(np.uint8)


def _merged_bias(base: StoredTensor, edit: Edit, order: RowOrder) -> StoredTensor:
    if edit.tensors.keys().isdisjoint(("bias", "b_bias")):
        return base
    index = order.adapter_rows(0, base.shape[0])
    trained = edit.tensors.get("bias")
    bias = (read_tensor(trained)[index] if trained else read_tensor(base)).float()
    if added := edit.tensors.get("b_bias"):
        bias = bias + edit.scale * read_tensor(added)[index].float()
    return _VectorInMemory("F32", base.shape, base.name, base.path, 0, bias.numpy().tobytes())
