"""Decodes and checks a request's images, and identifies each by a hash of its pixels."""

import hashlib
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from cachetools import LRUCache
from PIL import Image, ImageOps, UnidentifiedImageError

from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MAX_KNOWN_FILES = 4096
_decoding = threading.Semaphore(min(host.usable_threads(), 8))  # one decode may take a gigabyte


@dataclass(frozen=True)
class InputImage:
    """A checked image. It keeps the file and not the pixels, so that a long queue stays small."""

    key: bytes
    """The hash of its pixels."""
    rows: int
    columns: int
    """`rows` and `columns` count cells."""
    source: bytes | Image.Image = field(repr=False)

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def pixels(self, vision: VisionSpec) -> Floats:
        """Returns the pixels as [3, height, width], resized and normalized by mistral-common."""
        from mistral_common.tokens.tokenizers.image import transform_image

        cell = vision.patch_size * vision.merge_size
        return transform_image(_decode(self.source), (self.columns * cell, self.rows * cell))


class ImageLoader:
    def __init__(self, vision: VisionSpec, sources: ImageSources) -> None:
        self._vision, self._sources = vision, sources
        # A chat sends its images again at every turn, so each file's key and grid are cached.
        self._known: LRUCache[bytes, tuple[bytes, int, int]] = LRUCache(_MAX_KNOWN_FILES)
        self._lock = threading.Lock()

    def read(self, name: str, source: object) -> InputImage:
        """Loads an image. `name` is how an error refers to it."""
        with _as_input_error(f"{name} ({source})" if isinstance(source, Path) else name):
            if isinstance(source, Image.Image):
                image = _decode(source).copy()  # the caller may change its own
                return InputImage(*self._describe(image), image)
            data = self._sources.read(source)
            digest = hashlib.sha256(data).digest()
            with self._lock:
                description = self._known.get(digest)
            if description is None:
                with _decoding:
                    description = self._describe(_decode(data))
                with self._lock:
                    self._known[digest] = description
        return InputImage(*description, data)

    def _describe(self, image: Image.Image) -> tuple[bytes, int, int]:
        """Returns the image's key, and its rows and columns of cells."""
        key = hashlib.sha256(f"{image.mode}{image.size}".encode())
        key.update(image.tobytes())
        cell = self._vision.patch_size * self._vision.merge_size
        ratio = max(max(image.size) / self._vision.max_image_size, 1)
        # This follows mistral-common, which rounds a scaled-down side. transformers floors it.
        columns, rows = (-(-max(round(side / ratio), 1) // cell) for side in image.size)
        return key.digest(), rows, columns


def _decode(source: bytes | Image.Image) -> Image.Image:
    """Decodes the first frame, upright, as RGB or as RGBA if it has transparency."""
    image = (
        Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
    )
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f"is {image.width} x {image.height}, and must have 1 to {MAX_PIXELS:,} pixels"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        grey, key = np.asarray(image), image.info.get("transparency", -1)
        scaled = np.where(grey == key, 255, (grey.clip(0, 65535).astype(np.uint32) + 128) // 257)
        image = Image.fromarray(scaled.astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    """Turns any error in the block into an InputError that starts with the image's name."""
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
