"""One queue of images on their way through the resizer and the encoder."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from mbuild_runtime.executors.interface import MAX_PACKED_IMAGES
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.patches import Patches, cut_into_patches, pack
from mbuild_runtime.utils.arrays import Floats
from mbuild_runtime.utils.cancellation import cancelled_by

if TYPE_CHECKING:
    from mbuild_runtime.images.loader import InputImage

Images = list["InputImage"]


class ImageLane:
    """Holds at most two batches as pixels: one is resized while the other is encoded."""

    def __init__(self, vision: VisionSpec) -> None:
        self._vision = vision
        self._resizer = ThreadPoolExecutor(1, "mbuild-images")
        self._cancelled = threading.Event()
        self.unstarted: dict[int, deque[InputImage]] = {}
        """Each request's images. The requests take turns, an image at a time."""
        self.resizing: tuple[Images, Future[Patches]] | None = None
        self.running: tuple[Images, Generator[int, None, Floats]] | None = None

    @property
    def is_resized(self) -> bool:
        return self.resizing is not None and self.resizing[1].done()

    def drop_unneeded(self, is_needed: Callable[[bytes], bool]) -> None:
        """Stops the work on a batch once every request that wanted it has ended."""
        if self.running and not any(is_needed(image.key) for image in self.running[0]):
            self.running = None
        if self.resizing and not any(is_needed(image.key) for image in self.resizing[0]):
            self._cancelled.set()
            self.resizing = None

    def resize_next(self, is_needed: Callable[[bytes], bool], wake: Callable[[], None]) -> None:
        """Decodes and resizes the next batch on another thread, which then calls `wake`."""
        if not self.resizing and (batch := self._next_batch(is_needed)):
            self._cancelled = threading.Event()
            self.resizing = batch, self._resizer.submit(self._patches, batch, self._cancelled)
            self.resizing[1].add_done_callback(lambda _: wake())

    def close(self) -> None:
        self._cancelled.set()
        self._resizer.shutdown(cancel_futures=True)
        self.running = self.resizing = None

    def _next_batch(self, is_needed: Callable[[bytes], bool]) -> Images:
        started = {image.key for image in self.running[0]} if self.running else set()
        batch: Images = []
        room = self._vision.max_cells
        while self.unstarted and len(batch) < MAX_PACKED_IMAGES:
            request, images = next(iter(self.unstarted.items()))
            image = images[0]
            if is_needed(image.key) and image.key not in started:
                if image.cells > room:
                    break
                batch.append(image)
                started.add(image.key)
                room -= image.cells
            images.popleft()
            del self.unstarted[request]
            if images:
                self.unstarted[request] = images
        return batch

    def _patches(self, batch: Images, cancelled: threading.Event) -> Patches:
        with cancelled_by(cancelled):
            return pack([cut_into_patches(p.pixels(self._vision), self._vision) for p in batch])
