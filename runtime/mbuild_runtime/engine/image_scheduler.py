"""Encodes requests' images between steps, and gives each step the image embeddings that it needs.

A request joins the scheduler only once its images are encoded, so it never blocks another request.
"""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from mbuild_runtime import _core
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import MAX_PACKED_IMAGES, Encoder
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.images.cache import EmbeddingCache, ImageTokenIds
from mbuild_runtime.images.patches import Patches, cut_into_patches, pack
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
        self._resizer = ThreadPoolExecutor(1, "mbuild-images")

        self._queued: dict[int, Job] = {}
        """The requests that wait for room in the cache."""
        self._encoding: dict[int, Job] = {}
        """The requests that have room, and wait for their images to be encoded."""
        self._admitted: dict[int, Job] = {}
        """The requests that pin images in the cache, from encoding until they end."""
        self._unstarted: dict[bytes, InputImage] = {}
        self._resizing: tuple[list[InputImage], Future[Patches]] | None = None
        self._running: tuple[list[InputImage], Generator[int, None, Floats]] | None = None
        self._changed = False
        self.encoded = 0

    @property
    def waiting(self) -> int:
        return len(self._queued) + len(self._encoding)

    @property
    def busy(self) -> bool:
        """Whether `work` can make progress."""
        return bool(self._changed or self._running or (self._resizing and self._resizing[1].done()))

    def add(self, request: int, job: Job) -> None:
        self._queued[request], self._changed = job, True

    def remove(self, request: int) -> None:
        self._encoding.pop(request, None)
        self._changed |= self._queued.pop(request, None) is not None
        if job := self._admitted.pop(request, None):
            for key in job.image_cells:
                self._cache.unpin(key)
            self._changed = True

    def close(self) -> None:
        self._resizer.shutdown()
        self._running = None
        del self._encoder, self._cache

    def work(self, wake: Callable[[], None]) -> Iterator[tuple[int, list[int] | MbuildError]]:
        """Advances the encoding. Yields each finished request's id, with its prompt or an error.

        `wake` is called from another thread when there is more work to do.
        """
        self._changed = False
        self._admit()
        yield from self._start_encoder()
        self._resize_next(wake)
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
        """Admits requests in order of arrival, so that small images cannot starve a large one."""
        for request, job in list(self._queued.items()):
            if not self._cache.pin(job.image_cells):
                return
            self._encoding[request] = self._admitted[request] = self._queued.pop(request)
            self._unstarted |= {placed.image.key: placed.image for placed in job.images}

    def _resize_next(self, wake: Callable[[], None]) -> None:
        """Decodes and resizes the next batch on another thread, while this one is encoded."""
        if self._resizing:
            return
        started = {image.key for image in self._running[0]} if self._running else ()
        batch, room = list["InputImage"](), self._vision.max_cells
        for key, image in list(self._unstarted.items()):
            if self._cache.is_pending(key) and key not in started:
                if image.cells > room or len(batch) == MAX_PACKED_IMAGES:
                    break
                batch.append(image)
                room -= image.cells
            del self._unstarted[key]
        if batch:
            self._resizing = batch, self._resizer.submit(self._patches, batch)
            self._resizing[1].add_done_callback(lambda _: wake())

    def _patches(self, batch: list["InputImage"]) -> Patches:
        return pack([cut_into_patches(p.pixels(self._vision), self._vision) for p in batch])

    def _start_encoder(self) -> Iterator[tuple[int, MbuildError]]:
        if self._running and not self._is_needed(self._running[0]):
            self._running = None
        if self._running or not (self._resizing and self._resizing[1].done()):
            return
        (batch, patches), self._resizing = self._resizing, None
        if error := patches.exception():
            for request, job in list(self._encoding.items()):
                if any(image.key in job.image_cells for image in batch):
                    yield request, MbuildError(f"an image cannot be resized: {error!r}")
        elif self._is_needed(batch):
            self._running = batch, self._encoder.encode(patches.result())

    def _is_needed(self, batch: list["InputImage"]) -> bool:
        return any(self._cache.is_pending(image.key) for image in batch)

    def _run_encoder(self) -> None:
        if self._running is None:
            return
        (batch, slices), spent = self._running, 0
        try:
            while spent < self._flop_budget:
                spent += next(slices)
        except StopIteration as end:
            self._running, first = None, 0
            for image in batch:
                self._cache.put(image.key, end.value[first : first + image.cells].copy())
                first += image.cells
            self.encoded += len(batch)
