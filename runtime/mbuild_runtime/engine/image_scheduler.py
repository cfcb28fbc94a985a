"""Encodes requests' images between steps, and feeds their embeddings to the steps that take them.

A request joins the scheduler only once its images are encoded, so it holds up no other.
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
from mbuild_runtime.images.cache import EmbeddingCache, ImageNames
from mbuild_runtime.images.patches import Patches, cut_into_patches, pack
from mbuild_runtime.utils.arrays import Floats

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import InputImage


class ImageScheduler:
    """Used from the engine's thread alone."""

    def __init__(
        self, encoder: Encoder, spec: DecoderSpec, cache_cells: int, max_batch_tokens: int
    ) -> None:
        assert spec.vision is not None
        self._encoder, self._vision = encoder, spec.vision
        self._cache, self._names = EmbeddingCache(cache_cells), ImageNames()
        # Between two steps, it may delay running streams as much as a full prefill chunk would.
        self._budget = max_batch_tokens * spec.flops_per_token
        self._resizer = ThreadPoolExecutor(1, "mbuild-images")

        self._queued: dict[int, Job] = {}
        """Waiting for room in the cache."""
        self._encoding: dict[int, Job] = {}
        self._holders: dict[int, Job] = {}
        """Those being encoded, and those in the scheduler."""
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
        """`work` would get somewhere."""
        return bool(self._changed or self._running or (self._resizing and self._resizing[1].done()))

    def add(self, request: int, job: Job) -> None:
        self._queued[request], self._changed = job, True

    def remove(self, request: int) -> None:
        self._encoding.pop(request, None)
        self._changed |= self._queued.pop(request, None) is not None
        if job := self._holders.pop(request, None):
            for key in job.image_cells:
                self._cache.release(key)
            self._changed = True

    def close(self) -> None:
        self._resizer.shutdown()
        self._running = None
        del self._encoder, self._cache

    def work(self, wake: Callable[[], None]) -> Iterator[tuple[int, list[int] | MbuildError]]:
        """Yields each request that is ready, with its prompt for the scheduler, or that has failed.

        `wake` is called from another thread when the feed has become busy.
        """
        self._changed = False
        self._admit()
        yield from self._start()
        self._resize_next(wake)
        self._run()
        for request, job in list(self._encoding.items()):
            if not any(map(self._cache.lacks, job.image_cells)):
                prompt = list(self._encoding.pop(request).prompt)
                for image in job.images:
                    image.fill(prompt, self._names.token(image.picture.key))
                yield request, prompt

    def embeddings(self, step: _core.Step) -> Floats | None:
        if not step.image_rows:
            return None
        positions, offsets, parts = step.positions, step.sequence_offsets, []
        for i, request in enumerate(step.requests):
            first, last = positions[offsets[i]], positions[offsets[i + 1] - 1]
            for image in self._holders[request].images if request in self._holders else ():
                cells = slice(image.cells_before(first), image.cells_before(last + 1))
                parts.append(self._cache.get(image.picture.key)[cells])
        return np.concatenate(parts)

    def _admit(self) -> None:
        """In order of arrival, so that small images cannot starve a large one."""
        for request, job in list(self._queued.items()):
            if not self._cache.hold(job.image_cells):
                return
            self._encoding[request] = self._holders[request] = self._queued.pop(request)
            self._unstarted |= {image.picture.key: image.picture for image in job.images}

    def _resize_next(self, wake: Callable[[], None]) -> None:
        """The next batch is decoded and resized on another thread while this one is encoded."""
        if self._resizing:
            return
        started = {picture.key for picture in self._running[0]} if self._running else ()
        batch, room = list["InputImage"](), self._vision.max_cells
        for key, picture in list(self._unstarted.items()):
            if self._cache.lacks(key) and key not in started:
                if picture.cells > room or len(batch) == MAX_PACKED_IMAGES:
                    break
                batch.append(picture)
                room -= picture.cells
            del self._unstarted[key]
        if batch:
            self._resizing = batch, self._resizer.submit(self._patches, batch)
            self._resizing[1].add_done_callback(lambda _: wake())

    def _patches(self, batch: list["InputImage"]) -> Patches:
        return pack([cut_into_patches(p.pixels(self._vision), self._vision) for p in batch])

    def _start(self) -> Iterator[tuple[int, MbuildError]]:
        if self._running and not self._wanted(self._running[0]):
            self._running = None
        if self._running or not (self._resizing and self._resizing[1].done()):
            return
        (batch, patches), self._resizing = self._resizing, None
        if error := patches.exception():
            for request, job in list(self._encoding.items()):
                if any(picture.key in job.image_cells for picture in batch):
                    yield request, MbuildError(f"an image cannot be resized: {error!r}")
        elif self._wanted(batch):
            self._running = batch, self._encoder.encode(patches.result())

    def _wanted(self, batch: list["InputImage"]) -> bool:
        return any(self._cache.lacks(picture.key) for picture in batch)

    def _run(self) -> None:
        if self._running is None:
            return
        (batch, slices), spent = self._running, 0
        try:
            while spent < self._budget:
                spent += next(slices)
        except StopIteration as end:
            self._running, first = None, 0
            for picture in batch:
                self._cache.put(picture.key, end.value[first : first + picture.cells].copy())
                first += picture.cells
            self.encoded += len(batch)
