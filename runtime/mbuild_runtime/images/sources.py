"""Reads an image's bytes from base64, a file or a URL. Each front end chooses which it allows."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mbuild_runtime.errors import InputError

MAX_IMAGE_BYTES = 32 * 2**20
TOO_LARGE = f"is larger than {MAX_IMAGE_BYTES:,} bytes"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = {f"%{byte:02{case}}".encode(): bytes([byte]) for byte in b"+/=\r\n " for case in "xX"}


@dataclass(frozen=True)
class ImageSources:
    """The allowed sources of images. Bytes, base64 and data URLs are always allowed.

    An error's message has no subject, because the caller puts the image's name before it.
    """

    files: bool = False
    fetch: Callable[[str], bytes] | None = None

    def read(self, source: object) -> bytes:
        data = source if isinstance(source, bytes | bytearray) else self._resolve(source)
        if len(data) > MAX_IMAGE_BYTES:
            raise InputError(TOO_LARGE)
        return bytes(data)

    def _resolve(self, source: object) -> bytes:
        if isinstance(source, PathLike) and self.files:
            return _read_file(Path(source))
        if not isinstance(source, str) or not source:
            raise InputError("must have a data URL or base64")
        scheme = source[:6].lower()
        if scheme.startswith("data:"):
            return _from_base64(source.partition(",")[2])
        if scheme.startswith(("http:", "https:")):
            if self.fetch is None:
                raise InputError("is a URL, and no host may be fetched from: send it as a data URL")
            return self.fetch(source)
        if scheme.startswith("file:") and self.files:
            return _read_file(Path(unquote(urlsplit(source).path)))
        if self.files and _names_a_file(source):
            return _read_file(Path(source))
        return _from_base64(source)


def _names_a_file(text: str) -> bool:
    """Tells a path from base64. A slash proves nothing, since a JPEG in base64 starts with one."""
    return "." in text or (not re.match(r"/9j/|iVBOR|R0lGOD|UklGR", text) and len(text) < 256)


def _read_file(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {error}") from None


def _from_base64(text: str) -> bytes:
    """Decodes base64 that may have line breaks, URL escapes or no padding, as clients send it."""
    try:
        plain = text.encode("ascii")
        # `unquote` and `split` would make an object for each of millions of escapes or spaces.
        for escape, character in _ESCAPES.items() if "%" in text else ():
            plain = plain.replace(escape, character)
        plain = plain.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except ValueError:
        raise InputError("is neither a data URL nor base64. A server reads no local file") from None
