"""Decodes and checks a request's images, and names each by its pixels."""

import hashlib
import io
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mbuild_runtime.errors import InputError
from mbuild_runtime.format.spec import VisionSpec
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats

MAX_PIXELS = 64_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_REMEMBERED_FILES = 4096
_decoding = threading.Semaphore(min(host.usable_threads(), 8))  # each may take a gigabyte


@dataclass(frozen=True)
class InputImage:
    """It keeps the file and not the pixels, so that a long queue stays small."""

    key: bytes
    rows: int
    columns: int
    """Of cells."""
    source: bytes | Image.Image = field(repr=False)

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    def pixels(self, vision: VisionSpec) -> Floats:
        """[3, height, width], resized and normalized by mistral-common."""
        from mistral_common.tokens.tokenizers.image import transform_image

        cell = vision.patch_size * vision.merge_size
        return transform_image(_upright(self.source), (self.columns * cell, self.rows * cell))


class ImageLoader:
    def __init__(self, vision: VisionSpec, sources: ImageSources) -> None:
        self._vision, self._sources = vision, sources
        # A chat sends its images again at every turn.
        self._known: OrderedDict[bytes, tuple[bytes, int, int]] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, name: str, source: object) -> InputImage:
        with _blaming(f"{name} ({source})" if isinstance(source, Path) else name):
            if isinstance(source, Image.Image):
                image = _upright(source).copy()  # the caller may change its own
                return InputImage(*self._describe(image), image)
            data = self._sources.read(source)
            digest = hashlib.sha256(data).digest()
            if (facts := self._known.get(digest)) is None:
                with _decoding:
                    facts = self._describe(_upright(data))
        with self._lock:
            self._known[digest] = facts
            self._known.move_to_end(digest)
            if len(self._known) > _REMEMBERED_FILES:
                self._known.popitem(last=False)
        return InputImage(*facts, data)

    def _describe(self, image: Image.Image) -> tuple[bytes, int, int]:
        """The grid is mistral-common's: it rounds a shrunken side, where transformers floors it."""
        key = hashlib.sha256(f"{image.mode}{image.size}".encode())
        key.update(image.tobytes())
        cell = self._vision.patch_size * self._vision.merge_size
        ratio = max(max(image.size) / self._vision.max_image_size, 1)
        columns, rows = (-(-max(round(side / ratio), 1) // cell) for side in image.size)
        return key.digest(), rows, columns


def _upright(source: bytes | Image.Image) -> Image.Image:
    """In RGB, or in RGBA if it has transparency. Of an animation, the first frame."""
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
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name} {error}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, WebP or GIF image") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise InputError(f"{name} is a damaged image: {error}") from None
