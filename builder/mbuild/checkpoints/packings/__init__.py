"""One reader for each way in which checkpoints store a linear layer's weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mbuild.checkpoints.packings.base import StoredWeight
from mbuild.checkpoints.packings.block_fp8 import open_block_fp8
from mbuild.checkpoints.packings.compressed_integers import open_compressed_integers
from mbuild.checkpoints.packings.gptq_awq import open_gptq_or_awq
from mbuild.checkpoints.packings.nvfp4 import open_nvfp4
from mbuild.checkpoints.packings.plain import open_plain
from mbuild.checkpoints.quantization.scheme import Packing, Scheme
from mbuild.checkpoints.tensors import ModuleTensors, ShapeError, describe
from mbuild_runtime.errors import MbuildError

WEIGHT_SUFFIXES = ("weight", "weight_packed", "qweight")


@dataclass(frozen=True)
class _Reader:
    codes: dict[str, str]
    """Each suffix under which the packing may store its codes, with their type."""
    open: Callable[[ModuleTensors, int, int, Scheme], StoredWeight] | None = None
    """A packing with no reader of its own is stored as its format declares it."""

    def recognizes(self, stored: ModuleTensors) -> bool:
        found = ((stored.find(suffix), dtype) for suffix, dtype in self.codes.items())
        return any(tensor and tensor.dtype == dtype for tensor, dtype in found)


_GPTQ_OR_AWQ = _Reader({"qweight": "I32"}, open_gptq_or_awq)
_READERS: dict[Packing, _Reader] = {
    "fp8": _Reader({"weight": "F8_E4M3"}),
    "block_fp8": _Reader({"weight": "F8_E4M3"}, open_block_fp8),
    "compressed_integers": _Reader(
        {"weight_packed": "I32", "weight": "I8"}, open_compressed_integers
    ),
    "gptq": _GPTQ_OR_AWQ,
    "gptq_v2": _GPTQ_OR_AWQ,
    "awq": _GPTQ_OR_AWQ,
    "nvfp4": _Reader({"weight_packed": "U8", "weight": "U8"}, open_nvfp4),
}


def open_weight(
    stored: ModuleTensors, outputs: int, inputs: int, schemes: Sequence[Scheme]
) -> StoredWeight:
    """Takes a weight's tensors, in the first of the config's `schemes` that their shapes fit."""
    declared_formats = {scheme.format.name for scheme in schemes}
    errors = []
    for scheme in schemes:
        if (reader := _READERS[scheme.packing]).recognizes(stored):
            try:
                if reader.open:
                    return reader.open(stored, outputs, inputs, scheme)
                return open_plain(stored, outputs, inputs, declared_formats)
            except ShapeError as error:
                errors.append(error)
                stored.taken.clear()
    if errors:
        raise errors[0]
    if packed := stored.find("weight_packed", "qweight"):
        raise MbuildError(
            f"{describe(packed)} is a packed weight of type {packed.dtype}, and no "
            f"quantization_config in {stored.config_file} says how to read it"
        )
    return open_plain(stored, outputs, inputs, declared_formats)
