"""Lays out the arrays of STEP_INPUTS at fixed GPU addresses, and uploads them in one copy."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from mbuild_plugins.gpu.launch import Arena, Array
from mbuild_plugins.schemas import SAMPLES, TOKENS
from mbuild_plugins.step_inputs import STEP_INPUTS
from mbuild_runtime import _core
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.cuda import Device

_SCHEDULER_AXES = {
    name: array.length for name, array in STEP_INPUTS.items() if array.from_scheduler
}


class StepLayout:
    """The address of each step array, and its length in each bucket."""

    def __init__(self, arena: Arena, largest: Bucket, groups: int, listed_pages: int) -> None:
        self.largest, self.groups, self._listed_pages = largest, groups, listed_pages
        self.whole = {
            name: arena.take(STEP_INPUTS[name].dtype, length)
            for name, length in self._lengths(largest).items()
        }
        """The arrays at their lengths in the largest bucket."""

    def _lengths(self, bucket: Bucket) -> dict[str, int]:
        axes = {
            TOKENS: bucket.rows,
            SAMPLES: bucket.sequences,
            "sequence_bounds": bucket.sequences + 1,
            "tables": self.groups * bucket.sequences,
            "listed_pages": self._listed_pages,
        }
        return {
            name: axes[array.length] if isinstance(array.length, str) else array.length
            for name, array in STEP_INPUTS.items()
        }

    def buckets(self) -> Iterator[Bucket]:
        return self.largest.and_smaller()

    def arrays(self, bucket: Bucket) -> dict[str, Array]:
        lengths = self._lengths(bucket)
        return {name: replace(array, shape=(lengths[name],)) for name, array in self.whole.items()}

    def counts(self, bucket: Bucket) -> dict[str, int]:
        return {"sequences": bucket.sequences}


class StepInputs:
    """Owns the step arrays' GPU memory, and the pinned buffers that they are uploaded from."""

    def __init__(self, device: Device, largest: Bucket, groups: int, listed_pages: int) -> None:
        StepLayout(measure := Arena(), largest, groups, listed_pages)
        self._device, self._address = device, device.allocate(measure.used, "a step's inputs")
        self.layout = StepLayout(Arena(self._address), largest, groups, listed_pages)
        # There are two buffers, because one may still await its copy when the next step is written.
        self._staging = itertools.cycle(
            [(device.pinned(measure.used), device.event()) for _ in range(2)]
        )
        self._spans = cache(self._word_spans)

    def upload(self, step: _core.Step, bucket: Bucket, kv_pool: int) -> None:
        """Pads the step's arrays to the bucket's lengths, and queues their copy."""
        staging, copied = next(self._staging)
        self._device.wait_for(copied)
        words, spans = staging.view(np.int32), self._spans(bucket)
        words[spans["kv_pool"]].view(np.int64)[0] = kv_pool
        end = len(words)
        for name, axis in _SCHEDULER_AXES.items():
            values, view = getattr(step, name), words[spans[name]]
            if axis == "tables":
                # Each KV cache group's row is padded separately. The padding is never read.
                sequences = len(step.requests)
                tables = view.reshape(self.layout.groups, -1)
                tables[:, :sequences] = np.array(values).reshape(-1, sequences)
            elif axis == "listed_pages":
                # This is the last array, so the copy stops where its entries do.
                view[: len(values)] = values
                end = spans[name].start + len(values)
            else:
                # Repeating the last bound makes the padding sequences empty.
                view[: len(values)] = values
                view[len(values) :] = values[-1] if axis == "sequence_bounds" else 0
        self._device.upload(self._address, words[:end])
        self._device.record(copied)

    def _word_spans(self, bucket: Bucket) -> dict[str, slice]:
        """Returns where each array lies in a staging buffer, in 32-bit words."""
        spans = {}
        for name, array in self.layout.arrays(bucket).items():
            start = (array.address - self._address) // 4
            spans[name] = slice(start, start + array.nbytes // 4)
        return spans
