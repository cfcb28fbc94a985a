"""Tests the image formats, colour modes and encodings that people send."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mbuild_runtime import InputError
from support.cli import mbuild, refusal
from support.images import asking, linked, picture, saved
from support.parity import GREEDY

PLAIN = picture(45, 33)
GREY = PLAIN.convert("L")
PALETTE = PLAIN.quantize(16)


def with_white_at(image, where):
    return Image.fromarray(
        np.where(where[..., None], 255, np.asarray(image.convert("RGB"))).astype(np.uint8)
    )


def decoded(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PLAIN.transpose(Image.Transpose.ROTATE_90), exif=exif)


def half_transparent():
    clear = np.asarray(GREY) > 128
    return Image.fromarray(np.dstack([PLAIN, np.where(clear, 0, 255).astype(np.uint8)])), clear


GREY_16_BIT = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
CORNER, SHADE = PLAIN.getpixel((0, 0)), GREY.getpixel((0, 0))
FILES = {
    "WebP": (saved(PLAIN, "WEBP", lossless=True), PLAIN),
    "JPEG": (jpeg := saved(PLAIN, "JPEG", progressive=True), decoded(jpeg)),
    "CMYK": (cmyk := saved(PLAIN.convert("CMYK"), "JPEG"), decoded(cmyk)),
    "animated GIF": (saved(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE),
    "palette": (saved(PALETTE), PALETTE),
    "grey": (saved(GREY), GREY),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1")),
    "16-bit": (saved(GREY_16_BIT), GREY),
    "EXIF rotation": (rotated(), PLAIN),
    "alpha": (saved(half_transparent()[0]), with_white_at(PLAIN, half_transparent()[1])),
    "clear palette entry": (
        saved(PALETTE, transparency=0),
        with_white_at(PALETTE, np.asarray(PALETTE) == 0),
    ),
    "colour key": (
        saved(PLAIN, transparency=CORNER),
        with_white_at(PLAIN, (np.asarray(PLAIN) == CORNER).all(2)),
    ),
    "16-bit key": (
        saved(GREY_16_BIT, transparency=SHADE * 257),
        with_white_at(GREY, np.asarray(GREY) == SHADE),
    ),
}


def reply_logprobs(engine, image):
    return engine.chat(asking(image, "What?"), GREEDY).logprobs


@pytest.mark.parametrize("kind", FILES)
def test_a_file_equals_what_a_viewer_shows(engine, kind):
    data, shown = FILES[kind]
    assert reply_logprobs(engine, data) == reply_logprobs(engine, shown.convert("RGB"))


def test_every_way_to_give_an_image(small, engine, tmp_path):
    (path := tmp_path / "é 1.jpg").write_bytes(jpeg)
    text = base64.b64encode(jpeg).decode()
    wrapped, url_safe = base64.encodebytes(jpeg).decode(), base64.urlsafe_b64encode(jpeg).decode()
    parts = [
        linked(each) for each in (text, wrapped, url_safe.rstrip("="), str(path), path.as_uri())
    ]
    parts += [{"type": "image", "image": each} for each in (path, jpeg, Image.open(path))]
    parts += [
        {"type": kind, "image_url": f"data:;base64,{text}"} for kind in ("image_url", "input_image")
    ]
    expected = engine.chat(asking(jpeg, "What?"), GREEDY)
    assert [reply_logprobs(engine, part) for part in parts] == [expected.logprobs] * len(parts)
    assert engine.stats().encoded_images == 1

    printed = mbuild("run", small.engine, "What?", "--image", path, "--max-tokens", 12).stdout_bytes
    assert printed.decode() == f"{expected.text}\n"
    path.write_text("<html>")
    assert f"({path}) is not a PNG" in refusal("run", small.engine, "What?", "--image", path)


def header_only(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(PLAIN)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(PLAIN)[33:]


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (saved(PLAIN)[:2000], "is a damaged image"),
        (jpeg[:-300], "is a damaged image"),
        (saved(PLAIN, "TIFF"), "is not a PNG, JPEG, WebP or GIF"),
        (b"", "is not a PNG"),
        (header_only(8001, 8000), "is 8001 x 8000, and must have 1 to 64,000,000 pixels"),
        (header_only(10**5, 10**5), "has more than 64,000,000 pixels"),
        (linked("data:image/png;base64,!?"), "is neither a data URL nor base64"),
        (linked("missing.png"), "cannot be read"),
        (linked("http://127.0.0.1/a.png"), "is a URL"),
        (linked(None), "must have a data URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named(engine, bad, why):
    with pytest.raises(InputError, match=rf"^messages\[0\]\.content\[1\] {why}"):
        engine.chat(asking(PLAIN, bad), GREEDY)
    assert engine.stats().encoded_images == 0


def test_too_many_images_or_one_in_the_wrong_role(engine):
    with pytest.raises(InputError, match=r"content\[64\] is past the limit of 64 images"):
        engine.chat(asking(*[PLAIN] * 65))
    with pytest.raises(InputError, match="only a user or a tool may send"):
        engine.chat([asking(PLAIN)[0] | {"role": "system"}, *asking("Hello")])
