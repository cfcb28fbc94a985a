"""Encodes requests' images between steps, and gives each step the image embeddings that it needs.

A request joins the scheduler only once its images are encoded, so it never blocks another request.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mbuild_runtime import _core
from mbuild_runtime.engine.image_lane import ImageLane
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.cpu.encoder import CpuEncoder
from mbuild_runtime.executors.interface import Encoder
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.images.cache import EmbeddingCache, ImageTokenIds
from mbuild_runtime.utils.arrays import Floats

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import InputImage


class ImageScheduler:
    """Moves images through the cache, the resizer and the encoder, on the engine's thread."""

    def __init__(
        self, encoder: Encoder, spec: DecoderSpec, cache_cells: int, max_batch_tokens: int
    ) -> None:
        assert spec.vision is not None
        self._encoder, self._vision = encoder, spec.vision
        self._cache, self._token_ids = EmbeddingCache(cache_cells), ImageTokenIds()
        # Between two steps, the encoder may do as much arithmetic as a full prefill chunk.
        self._flop_budget = max_batch_tokens * spec.flops_per_token
        # A GPU's encoder has one set of buffers, so it finishes a batch before it starts another.
        self._interleaves = isinstance(encoder, CpuEncoder)
        # Each size of image has its own lane, so that it does not queue behind larger ones.
        self._lanes = [ImageLane(spec.vision) for _ in range(3)]
        self._small, self._slow_to_encode, self._slow_to_decode = self._lanes

        self._queued: dict[int, Job] = {}
        """The requests that wait for room in the cache."""
        self._encoding: dict[int, Job] = {}
        """The requests that have room, and wait for their images to be encoded."""
        self._admitted: dict[int, Job] = {}
        """The requests that pin images in the cache, from encoding until they end."""
        self._may_pass = spec.vision.max_cells
        """How many more cells may be admitted ahead of the first request in the queue."""
        self._changed = False
        self.encoded = 0

    @property
    def waiting(self) -> int:
        return len(self._queued) + len(self._encoding)

    @property
    def busy(self) -> bool:
        """Whether `work` can make progress."""
        return self._changed or any(lane.running or lane.is_resized for lane in self._lanes)

    def add(self, request: int, job: Job) -> None:
        self._queued[request], self._changed = _with_salted_images(job), True

    def remove(self, request: int) -> None:
        self._encoding.pop(request, None)
        self._changed |= self._queued.pop(request, None) is not None
        if job := self._admitted.pop(request, None):
            for key in job.image_cells:
                self._cache.unpin(key)
            for lane in self._lanes:
                lane.unstarted.pop(request, None)
            self._changed = True

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        del self._encoder, self._cache

    def work(self, wake: Callable[[], None]) -> Iterator[tuple[int, list[int] | MbuildError]]:
        """Advances the encoding. Yields each finished request's id, with its prompt or an error.

        `wake` is called from another thread when there is more work to do.
        """
        self._changed = False
        self._admit()
        for lane in self._lanes:
            lane.drop_unneeded(self._cache.is_pending)
            yield from self._start_encoder(lane)
            lane.resize_next(self._cache.is_pending, wake)
        self._run_encoder()
        for request, job in list(self._encoding.items()):
            if not any(map(self._cache.is_pending, job.image_cells)):
                prompt = list(self._encoding.pop(request).prompt)
                for placement in job.images:
                    placement.fill(prompt, self._token_ids.get(placement.image.key))
                yield request, prompt

    def embeddings(self, step: _core.Step) -> Floats | None:
        """Returns one embedding for each image token of the step, or None if it has none."""
        if not step.image_rows:
            return None
        positions, offsets, parts = step.positions, step.sequence_offsets, []
        for i, request in enumerate(step.requests):
            if request not in self._admitted:
                continue
            first, last = positions[offsets[i]], positions[offsets[i + 1] - 1]
            for placement in self._admitted[request].images:
                cells = slice(placement.cells_before(first), placement.cells_before(last + 1))
                parts.append(self._cache.get(placement.image.key)[cells])
        return np.concatenate(parts)

    def _admit(self) -> None:
        """Admits the requests that fit. Only so many cells may pass one that does not."""
        is_passing = False
        for request, job in list(self._queued.items()):
            cells = sum(job.image_cells.values())
            if (is_passing and cells > self._may_pass) or not self._cache.pin(job.image_cells):
                is_passing = True
                continue
            self._may_pass = self._may_pass - cells if is_passing else self._vision.max_cells
            self._encoding[request] = self._admitted[request] = self._queued.pop(request)
            for placement in job.images:
                unstarted = self._lane_of(placement.image).unstarted
                unstarted.setdefault(request, deque()).append(placement.image)

    def _lane_of(self, image: "InputImage") -> ImageLane:
        if image.is_large:
            return self._slow_to_decode
        return self._slow_to_encode if image.cells > self._vision.max_cells // 4 else self._small

    def _start_encoder(self, lane: ImageLane) -> Iterator[tuple[int, MbuildError]]:
        is_taken = any(other.running for other in ([lane] if self._interleaves else self._lanes))
        if is_taken or lane.resizing is None or not lane.is_resized:
            return
        (batch, patches), lane.resizing = lane.resizing, None
        if error := patches.exception():
            for request, job in list(self._encoding.items()):
                if any(image.key in job.image_cells for image in batch):
                    yield request, MbuildError(f"an image cannot be resized: {error!r}")
        else:
            lane.running = batch, self._encoder.encode(patches.result())

    def _run_encoder(self) -> None:
        """Spends this step's budget on the first lane that has a batch, which then goes last."""
        lane = next((lane for lane in self._lanes if lane.running), None)
        if lane is None or lane.running is None:
            return
        self._lanes.remove(lane)
        self._lanes.append(lane)
        (batch, slices), spent = lane.running, 0
        try:
            while spent < self._flop_budget:
                spent += next(slices)
        except StopIteration as end:
            lane.running, first = None, 0
            for image in batch:
                self._cache.put(image.key, end.value[first : first + image.cells].copy())
                first += image.cells
            self.encoded += len(batch)


def _with_salted_images(job: Job) -> Job:
    """A hit in the cache would tell a client that another one has sent the same image."""
    if job.salt is None:
        return job
    salt = str(job.salt).encode()
    images = [replace(p, image=replace(p.image, key=salt + p.image.key)) for p in job.images]
    return replace(job, images=images)
