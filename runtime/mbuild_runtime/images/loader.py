"""Checks a request's images, identifies each by a hash of its pixels, and resizes it on demand."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from cachetools import LRUCache
from PIL import Image, UnidentifiedImageError

from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.decoding import LARGE_PIXELS, MAX_PIXELS, upright_copy, with_pixels
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.utils.arrays import Floats
from mbuild_runtime.utils.cancellation import raise_if_cancelled

_MAX_KNOWN_FILES = 4096
_STRIP_PIXELS = 2**20
_Description = tuple[bytes, int, int, bool]


@dataclass(frozen=True)
class InputImage:
    """A checked image. It keeps the file and not the pixels, so that a long queue stays small."""

    key: bytes
    """The hash of its pixels."""
    rows: int
    columns: int
    """`rows` and `columns` count cells."""
    is_large: bool
    """Whether it has so many pixels that it is slow to decode."""
    source: bytes | Image.Image = field(repr=False)

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def pixels(self, vision: VisionSpec) -> Floats:
        """Returns the pixels as [3, height, width], resized and normalized as in mistral-common."""
        from mistral_common.tokens.tokenizers.image import transform_image

        cell = vision.patch_size * vision.merge_size
        size = self.columns * cell, self.rows * cell
        transform = _transform_by_channel if self.is_large else transform_image
        if isinstance(self.source, bytes):
            return with_pixels(self.source, lambda image: transform(image, size))
        return transform(self.source, size)


def _transform_by_channel(image: Image.Image, size: tuple[int, int]) -> Floats:
    """Equals mistral-common's `transform_image` to within rounding, in a third of its memory."""
    import cv2
    from mistral_common.tokens.tokenizers.image import DATASET_MEAN, DATASET_STD, normalize

    channels = [
        cv2.resize(np.asarray(image.getchannel(c), np.float32), size, interpolation=cv2.INTER_CUBIC)
        for c in range(3)
    ]
    return normalize(np.dstack(channels), DATASET_MEAN, DATASET_STD)


class ImageLoader:
    def __init__(self, vision: VisionSpec, sources: ImageSources) -> None:
        self._vision, self._sources = vision, sources
        # A chat sends its images again at every turn, so each file's key and grid are cached.
        self._known: LRUCache[bytes, _Description] = LRUCache(_MAX_KNOWN_FILES)
        self._lock = threading.Lock()

    def read(self, name: str, source: object) -> InputImage:
        """Loads an image. `name` is how an error refers to it."""
        raise_if_cancelled()
        with _as_input_error(f"{name} ({source})" if isinstance(source, Path) else name):
            if isinstance(source, Image.Image):
                image = upright_copy(source)  # the caller may change its own
                return InputImage(*self._describe(image), image)
            data = self._sources.read(source)
            digest = hashlib.sha256(data).digest()
            with self._lock:
                description = self._known.get(digest)
            if description is None:
                description = with_pixels(data, self._describe)
                with self._lock:
                    self._known[digest] = description
        return InputImage(*description, data)

    def _describe(self, image: Image.Image) -> _Description:
        """Returns the fields of an `InputImage`, but for its source."""
        width, height = image.size
        key, strip = hashlib.sha256(f"{image.size}".encode()), _STRIP_PIXELS // width
        for top in range(0, height, strip):
            key.update(image.crop((0, top, width, min(top + strip, height))).tobytes())
        cell = self._vision.patch_size * self._vision.merge_size
        ratio = max(max(image.size) / self._vision.max_image_size, 1)
        # This follows mistral-common, which rounds a scaled-down side. transformers floors it.
        columns, rows = (-(-max(round(side / ratio), 1) // cell) for side in image.size)
        return key.digest(), rows, columns, width * height > LARGE_PIXELS


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    """Turns a fault of the image into an InputError that starts with the image's name."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    except MbuildError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, WebP or GIF image") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types of exception
        raise InputError(f"{name} is a damaged image: {error}") from None
