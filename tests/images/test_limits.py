"""Tests each limit on an image at its edge, and that a small image passes large ones."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from mistral_common.tokens.tokenizers.image import transform_image
from PIL import Image, PngImagePlugin

from mbuild_runtime import Engine, InputError, SamplingParams
from mbuild_runtime.images import decoding
from mbuild_runtime.images.loader import ImageLoader, InputImage
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.utils.cancellation import cancelled_by
from mbuild_runtime.utils.memory_gate import MemoryGate
from support.images import asking, linked, picture, saved
from support.parity import GREEDY
from support.servers import ask, eventually, serving

MIB = 2**20
TINY = picture(30, 30)
LARGE = [saved(Image.new("L", (2001, 2000), shade)) for shade in range(4)]


def reply(engine, image):
    return engine.chat(asking(image if isinstance(image, dict) else raw(image)), GREEDY).logprobs


def raw(image):
    return {"type": "image", "image": image}


def loader_of(engine):
    vision = engine._runner.folder.spec.vision
    return ImageLoader(vision, ImageSources()), vision


def test_a_file_may_have_32_mib(engine):
    assert reply(engine, saved(TINY).ljust(32 * MIB)) == reply(engine, TINY)
    with pytest.raises(InputError, match="is larger than 33,554,432 bytes"):
        reply(engine, saved(TINY).ljust(32 * MIB + 1))


def test_a_body_may_have_32_mib_and_so_images_of_just_under_24(small):
    def chat(file_bytes, body_bytes=0):
        body = {"messages": asking(saved(TINY).ljust(file_bytes)), "max_tokens": 1}
        return ask(server, "/v1/chat/completions", json.dumps(body).encode().ljust(body_bytes))

    with serving(small.engine) as server:
        assert chat(24 * MIB - 1024, 32 * MIB)[0] == 200
        status, refusal = chat(24 * MIB)
    assert (status, "base64" in refusal["error"]["message"]) == (413, True)


def test_the_most_pixels_and_the_longest_side(engine):
    loader, _ = loader_of(engine)
    assert loader.read("it", saved(Image.new("1", (1_000_000, 64)))).cells == 15
    with pytest.raises(InputError, match="no side may be longer than 1,000,000"):
        loader.read("it", saved(Image.new("1", (1_000_001, 1))))


@pytest.mark.parametrize("compressed", [False, True])
def test_megabytes_of_xmp_are_harmless(engine, compressed):
    (info := PngImagePlugin.PngInfo()).add_itxt(
        "XML:com.adobe.xmp", "x" * 1_500_000, zip=compressed
    )
    assert reply(engine, saved(TINY, pnginfo=info)) == reply(engine, TINY)


def test_metadata_and_scans_that_would_take_too_long_are_refused(engine):
    (info := PngImagePlugin.PngInfo()).add_text("bomb", "x" * (32 * MIB + 1), zip=True)
    with pytest.raises(InputError, match="more metadata"):
        reply(engine, saved(TINY, pnginfo=info))
    jpeg = saved(TINY, "JPEG", progressive=True)
    last_scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    with pytest.raises(InputError, match="more than 1,000 scans"):
        reply(engine, jpeg[:-2] + last_scan * 1000 + jpeg[-2:])


def test_base64_may_be_url_escaped(engine):
    escaped = quote(base64.encodebytes(saved(TINY)), safe="")
    assert reply(engine, linked(f"data:image/png;base64,{escaped}")) == reply(engine, TINY)


def test_a_large_image_is_resized_as_mistral_common_does(engine):
    loader, vision = loader_of(engine)
    image = loader.read("it", original := picture(2500, 1700))
    expected = transform_image(original, (image.columns * 28, image.rows * 28))
    assert image.is_large
    np.testing.assert_allclose(image.pixels(vision), expected, rtol=0, atol=1e-5)


def test_a_small_image_is_decoded_while_large_ones_wait_for_memory(engine):
    cancelled = threading.Event()

    def abandoned():
        with cancelled_by(cancelled):
            reply(engine, LARGE[1])

    with ThreadPoolExecutor() as pool:
        with decoding._large_images.holding(2**30):
            waiting, leaving = pool.submit(reply, engine, LARGE[0]), pool.submit(abandoned)
            eventually(lambda: len(decoding._large_images._waiting) == 2)
            assert reply(engine, saved(TINY))
            cancelled.set()
            assert "cancelled" in str(leaving.exception(60))
            assert not waiting.done()
        assert waiting.result(60)


def test_the_memory_gate_serves_in_order_of_arrival():
    gate, order = MemoryGate(4), []

    def hold(size):
        with gate.holding(size):
            order.append(size)

    with ThreadPoolExecutor() as pool, gate.holding(1):
        pool.submit(hold, 3).result(60)
        for waiting, size in enumerate([4, 2], 1):
            pool.submit(hold, size)
            eventually(lambda count=waiting: len(gate._waiting) == count)
        assert order == [3]
    assert order == [3, 4, 2]


def test_a_small_image_passes_large_ones_that_are_being_resized(engine, monkeypatch):
    pixels, released = InputImage.pixels, threading.Event()
    monkeypatch.setattr(
        InputImage, "pixels", lambda i, v: (i.is_large and released.wait(), pixels(i, v))[1]
    )
    with ThreadPoolExecutor() as pool:
        try:
            large = [pool.submit(reply, engine, image) for image in LARGE]
            eventually(lambda: engine.stats().waiting == 4)
            assert pool.submit(reply, engine, TINY).result(60)
        finally:
            released.set()
        assert all(each.result(60) for each in large)


def test_small_images_pass_a_request_that_waits_for_the_cache_but_not_for_ever(small):
    with Engine(small.engine, image_cache_bytes=440 * 80 * 4) as engine:
        runner, images = engine._runner, engine._runner.loop._images

        def job(*size):
            return engine._chat_job(asking(picture(*size)), SamplingParams(max_tokens=1), {})

        runner.loop._images = None  # this thread now drives the image scheduler
        jobs = [job(420, 420, 0), job(420, 420, 1), *[job(280, 280)] * 3]  # 225 and 100 cells
        for request, each in enumerate(jobs):
            images.add(request, each)
        images._admit()
        assert list(images._admitted) == [0, 2, 3]
        images.remove(0)
        images._admit()
        assert list(images._admitted) == [2, 3, 1, 4]
