"""Decodes image files, within one memory budget for the whole process."""

import io
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from mbuild_runtime.errors import InputError
from mbuild_runtime.images.sources import MAX_IMAGE_BYTES
from mbuild_runtime.utils.cancellation import raise_if_cancelled
from mbuild_runtime.utils.memory_gate import MemoryGate

MAX_PIXELS = 64_000_000
MAX_SIDE = 1_000_000  # libpng's limit. Each row costs memory, however narrow it is.
LARGE_PIXELS = 4_000_000
_MAX_JPEG_SCANS = 1000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_BYTES_PER_PIXEL = 16  # WebP's decoder needs the most: it holds four copies of the pixels
_SMALL_BYTES = 2**27

# Small images have a budget of their own, so that they never wait for a large one.
_small_images, _large_images = MemoryGate(4 * _SMALL_BYTES), MemoryGate(2**30)
# Photoshop writes megabytes of XMP. Pillow's limit on a chunk is 1 MiB, and only a global sets it.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_IMAGE_BYTES)

Result = TypeVar("Result")


def with_pixels(data: bytes, use: Callable[[Image.Image], Result]) -> Result:
    """Decodes a file, and returns `use` of it. The pixels count against the budget until then."""
    with _small_images.holding(_SMALL_BYTES):
        width, height = _open(data).size
        if width * height <= LARGE_PIXELS:
            return use(_decode(data))
    with _large_images.holding(width * height * _BYTES_PER_PIXEL):
        return use(_decode(data))


def upright_copy(image: Image.Image) -> Image.Image:
    """Returns a copy of a caller's image, as `with_pixels` would decode it from a file."""
    _check_size(image)
    return _as_rgb(ImageOps.exif_transpose(image))


class _CancellableFile(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        raise_if_cancelled()
        return super().read(size)


def _open(data: bytes) -> Image.Image:
    """Reads and checks the file's header."""
    try:
        image = Image.open(_CancellableFile(data), formats=_FORMATS)
    except ValueError as error:
        if "MAX_TEXT" in str(error):
            raise InputError("has more metadata than is allowed, once decompressed") from None
        raise
    _check_size(image)
    # A scan may take a few bytes of the file, and the decoder then passes over every pixel.
    if image.info.get("progressive") and data.count(b"\xff\xda") > _MAX_JPEG_SCANS:
        raise InputError(f"is a progressive JPEG of more than {_MAX_JPEG_SCANS:,} scans")
    return image


def _check_size(image: Image.Image) -> None:
    size = f"is {image.width} x {image.height}"
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(f"{size}, and must have 1 to {MAX_PIXELS:,} pixels")
    if max(image.size) > MAX_SIDE:
        raise InputError(f"{size}, and no side may be longer than {MAX_SIDE:,} pixels")


def _decode(data: bytes) -> Image.Image:
    """Decodes the first frame, upright."""
    image = _open(data)
    ImageOps.exif_transpose(image, in_place=True)
    return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    """Converts to 8-bit RGB. Transparency becomes white, as it does in mistral-common."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white
        shades = ((np.arange(2**16) + 128) // 257).astype(np.uint8)
        if (key := image.info.get("transparency")) is not None:
            shades[key] = 255
        image = Image.fromarray(shades[np.asarray(image).clip(0, 65535)])
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    clear = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(clear, mask=clear)
    return white
