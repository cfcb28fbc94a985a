"""Streams a checkpoint into the engine's weights files."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.graph.shard import Split
from mbuild.models.declared import declared_weights, weights_in_panels
from mbuild.utils.progress import note, progress
from mbuild_plugins import panels
from mbuild_plugins.dtypes import from_torch
from mbuild_runtime.format.manifest import WEIGHTS, rank_weights
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.format.tensor_file import TensorType, TensorWriter

_Rows = Iterator[tuple[tuple[str, str], Tensor]]
"""Each item is a file's name and a weight's name, with that weight's next rows."""


def stored_types(spec: DecoderSpec) -> dict[str, TensorType]:
    """Returns the type of each weight in the files of one rank."""
    in_panels = weights_in_panels(spec)
    return {
        name: TensorType(
            from_torch(weight.dtype),
            panels.packed_shape(weight.shape[0], weight.shape[1], in_panels[name])
            if name in in_panels
            else tuple(weight.shape),
        )
        for name, weight in declared_weights(spec.one_rank()).items()
    }


def write_weights(
    checkpoint: Checkpoint, spec: DecoderSpec, splits: Mapping[str, Split], folder: Path
) -> None:
    if rounded := checkpoint.rounded_dtypes:
        note(f"rounding {' and '.join(rounded)} weights to BF16")
    types, in_panels = stored_types(spec), weights_in_panels(spec)
    files = {WEIGHTS: {name: kind for name, kind in types.items() if name not in splits}}
    for rank in range(spec.tp if splits else 0):
        files[rank_weights(rank)] = {name: types[name] for name in splits}

    total = sum(kind.nbytes for kinds in files.values() for kind in kinds.values())
    with ExitStack() as stack, progress("weights", total) as bar:
        writers = {
            file: TensorWriter(stack.enter_context((folder / file).open("wb")), kinds)
            for file, kinds in files.items()
        }
        shares = _split_among_ranks(checkpoint.stream(), splits, spec.tp)
        for (file, name), rows in _in_whole_panels(shares, in_panels):
            stored = panels.pack(rows, in_panels[name]) if name in in_panels else _dense(rows)
            writers[file].append(name, stored.flatten().view(torch.uint8).numpy())
            bar.update(stored.nbytes)
        for writer in writers.values():
            writer.check_complete()


def _split_among_ranks(
    stream: Iterable[tuple[str, Tensor]], splits: Mapping[str, Split], ranks: int
) -> _Rows:
    rows_seen: Counter[str] = Counter()

    @lru_cache(16)  # a stack of experts has hundreds of spans, and a slab meets one or two
    def spans_of(name: str) -> list[list[range]]:
        return [list(splits[name].ranges(rank, ranks)) for rank in range(ranks)]

    for name, rows in stream:
        if (split := splits.get(name)) is None:
            yield (WEIGHTS, name), rows
            continue
        seen = rows_seen[name]
        for rank, spans in enumerate(spans_of(name)):
            key = rank_weights(rank), name
            for span in spans:
                if split.axis:
                    yield key, rows[:, span.start : span.stop]
                elif span.start < seen + len(rows) and span.stop > seen:
                    yield key, rows[max(span.start - seen, 0) : span.stop - seen]
        rows_seen[name] += len(rows)


def _dense(rows: Tensor) -> Tensor:
    """`contiguous` would leave the stride of a broadcast scale with one element at 0."""
    return rows.clone(memory_format=torch.contiguous_format)


def _in_whole_panels(stream: _Rows, in_panels: Container[str]) -> _Rows:
    """Holds back the rows of a partly filled panel, which the next projection may complete."""
    held: dict[tuple[str, str], Tensor] = {}
    for key, rows in stream:
        if key in held:
            rows = torch.cat([held.pop(key), rows])
        if key[1] in in_panels and (extra := len(rows) % panels.WIDTH):
            rows, held[key] = rows[:-extra], rows[-extra:].clone()
        if len(rows):
            yield key, rows
    yield from held.items()
