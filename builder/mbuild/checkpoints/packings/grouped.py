"""What the packings with a scale for each group of inputs have in common."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from mbuild.checkpoints.packings.base import Rows, StoredWeight, groups_of
from mbuild.checkpoints.quantization.scheme import ALTERNATIVES, Scheme
from mbuild.checkpoints.tensors import ModuleTensors, describe, read_tensor
from mbuild_plugins.weight_formats.grouped import CODES
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor


@dataclass(frozen=True, kw_only=True)
class GroupedWeight(StoredWeight):
    scheme: Scheme
    codes: StoredTensor
    scales: StoredTensor

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        outputs: int,
        inputs: int,
        codes: StoredTensor,
        scales: StoredTensor,
        **more: Any,
    ) -> Self:
        scheme = replace(scheme, scale_dtype=scales.dtype)
        sizes = {"outputs": outputs, "inputs": inputs}
        more |= {"codes": codes, "scales": scales, **sizes}
        return cls(name=codes.name, format=scheme.format, scheme=scheme, **more)

    @abstractmethod
    def read_codes(self, first: int, count: int) -> Tensor:
        """Returns the codes as the engine's format lays them out."""

    @abstractmethod
    def read_scales(self, first: int, count: int) -> Tensor:
        """Returns a scale for each of these outputs and each stored group."""

    def read_zero_points(self, first: int, count: int) -> Tensor:
        """Returns an unsigned zero point for each scale. Only an asymmetric packing has any."""
        raise NotImplementedError

    def output_scale(self) -> Tensor:
        return torch.ones(1)

    def read(self, first: int, count: int) -> Rows:
        rows = {
            "weight": self.read_codes(first, count),
            "scale": self._for_the_engines_groups(self.read_scales(first, count)),
            "output_scale": self.output_scale().repeat(count),
        }
        if self.scheme.asymmetric:
            zero_points = self._for_the_engines_groups(self.read_zero_points(first, count))
            rows["zero_point"] = zero_points * CODES[self.scheme.codes].zero_point_steps
        return rows

    def _for_the_engines_groups(self, values: Tensor) -> Tensor:
        size = self.format.tensors["scale"].group_size
        if self.scheme.group_size in (0, size):
            return values.contiguous()
        repeated = values.repeat_interleave(self.scheme.group_size // size, 1)
        return repeated[:, : groups_of(self.inputs, size)].contiguous()


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Returns the codes in each row of int32 words as bytes, the lowest bits first."""
    data = as_bytes(words)
    return data if bits == 8 else torch.stack([data & 0xF, data >> 4], -1).flatten(1)


def as_bytes(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(len(words), -1)


def pack_nibbles(codes: Tensor) -> Tensor:
    even = functional.pad(codes, (0, codes.shape[1] % 2))
    return even[:, 0::2] | even[:, 1::2] << 4


def check_group_order(stored: ModuleTensors, suffix: str, scheme: Scheme, inputs: int) -> None:
    """Refuses a weight whose groups are not runs of adjacent inputs."""
    if stored.find(suffix) is None:
        return refuse_act_order(scheme)
    tensor = stored.take([suffix], [(inputs,)], ["I32", "I64"])
    groups, in_order = read_tensor(tensor), torch.arange(inputs) // (scheme.group_size or inputs)
    # compressed-tensors fills the tensor with -1 where it has not reordered anything.
    if not ((groups == in_order).all() or (groups == -1).all()):
        setting = scheme.act_order or "desc_act or actorder"
        raise _act_order_error(f"{describe(tensor)} scatters the inputs of each group ({setting})")
    return None


def refuse_act_order(scheme: Scheme) -> None:
    """Goes by the config, for when no stored tensor shows the order of the inputs."""
    if scheme.act_order:
        raise _act_order_error(f"the checkpoint's {scheme.act_order}")


def _act_order_error(cause: str) -> MbuildError:
    return MbuildError(
        f"{cause}, and mbuild does not read weights in act-order. {ALTERNATIVES} without act-order"
    )
