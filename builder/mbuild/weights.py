"""Streams a checkpoint into the engine's weights file."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.stream import DTYPES
from mbuild.models.declared import declared_weights
from mbuild.report import note, progress
from mbuild_plugins import panels
from mbuild_runtime.folder.spec import DecoderSpec
from mbuild_runtime.folder.tensor_file import TensorType, TensorWriter

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def stored_types(spec: DecoderSpec) -> dict[str, TensorType]:
    return {
        name: TensorType(
            _DTYPE_NAMES[weight.dtype],
            panels.packed_shape(*weight.shape) if weight.ndim == 2 else tuple(weight.shape),
        )
        for name, weight in declared_weights(spec).items()
    }


def write_weights(checkpoint: Checkpoint, path: Path) -> None:
    if rounded := checkpoint.rounded_dtypes:
        note(f"rounding {' and '.join(rounded)} weights to BF16")
    types = stored_types(checkpoint.spec)
    with path.open("wb") as file, progress("weights", sum(t.nbytes for t in types.values())) as bar:
        writer = TensorWriter(file, types)
        for name, rows in _in_whole_panels(checkpoint.stream()):
            stored = panels.pack(rows) if rows.ndim == 2 else rows.clone()
            writer.append(name, stored.flatten().view(torch.uint8).numpy())
            bar.update(stored.nbytes)
        writer.check_complete()


def _in_whole_panels(stream: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Holds back the rows of a part-filled panel, which the next of a stack may complete."""
    held: dict[str, Tensor] = {}
    for name, rows in stream:
        if name in held:
            rows = torch.cat([held.pop(name), rows])
        if rows.ndim == 2 and (extra := len(rows) % panels.WIDTH):
            rows, held[name] = rows[:-extra], rows[-extra:].clone()
        if len(rows):
            yield name, rows
    yield from held.items()
