"""A step's arrays on the GPU. They keep their addresses, and travel in one copy."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from mbuild_plugins.gpu.launch import Arena, Array
from mbuild_runtime import _core
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.cuda import Device


def step_shapes(bucket: Bucket, groups: int, listed_pages: int) -> dict[str, tuple[str, int]]:
    """The page table comes last, so that a copy can stop where its entries do."""
    return {
        "kv_pool": ("I64", 1),
        "tokens": ("I32", bucket.rows),
        "positions": ("I32", bucket.rows),
        "sample_rows": ("I32", bucket.sequences),
        "sequence_offsets": ("I32", bucket.sequences + 1),
        "table_offsets": ("I32", groups * bucket.sequences),
        "page_table": ("I32", listed_pages),
    }


class StepLayout:
    def __init__(self, arena: Arena, largest: Bucket, groups: int, listed_pages: int) -> None:
        self.largest, self.groups, self._listed_pages = largest, groups, listed_pages
        shapes = step_shapes(largest, groups, listed_pages)
        self.whole = {name: arena.take(*shape) for name, shape in shapes.items()}

    def buckets(self) -> Iterator[Bucket]:
        return self.largest.and_smaller()

    def arrays(self, bucket: Bucket) -> dict[str, Array]:
        shapes = step_shapes(bucket, self.groups, self._listed_pages)
        return {name: replace(self.whole[name], shape=(n,)) for name, (_, n) in shapes.items()}

    def counts(self, bucket: Bucket) -> dict[str, int]:
        return {"sequences": bucket.sequences}


class StepInputs:
    def __init__(self, device: Device, largest: Bucket, groups: int, listed_pages: int) -> None:
        StepLayout(measure := Arena(), largest, groups, listed_pages)
        self._device, self._address = device, device.allocate(measure.used, "a step's inputs")
        self.layout = StepLayout(Arena(self._address), largest, groups, listed_pages)
        # One may still be waiting to be copied while the next step is written.
        self._staging = itertools.cycle(
            [(device.pinned(measure.used), device.event()) for _ in range(2)]
        )
        self._spans = cache(self._word_spans)

    def upload(self, step: _core.Step, bucket: Bucket, kv_pool: int) -> None:
        staging, copied = next(self._staging)
        self._device.wait_for(copied)
        words = staging.view(np.int32)
        views = {name: words[span] for name, span in self._spans(bucket).items()}
        sequences, pages = len(step.requests), step.page_table

        views["kv_pool"].view(np.int64)[0] = kv_pool
        for name, values, padding in (
            ("tokens", step.tokens, 0),
            ("positions", step.positions, 0),
            ("sample_rows", step.sample_rows, 0),
            ("sequence_offsets", step.sequence_offsets, step.sequence_offsets[-1]),
        ):
            views[name][: len(values)] = values
            views[name][len(values) :] = padding
        tables = views["table_offsets"].reshape(self.layout.groups, -1)
        tables[:, :sequences] = np.array(step.table_offsets).reshape(-1, sequences)
        views["page_table"][: len(pages)] = pages
        end = self.layout.whole["page_table"].address - self._address + pages.nbytes
        self._device.upload(self._address, staging[:end])
        self._device.record(copied)

    def _word_spans(self, bucket: Bucket) -> dict[str, slice]:
        return {
            name: slice(start := (array.address - self._address) // 4, start + array.nbytes // 4)
            for name, array in self.layout.arrays(bucket).items()
        }
