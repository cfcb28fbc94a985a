"""Tests that packing, caching, preempting and cancelling images never changes the output."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from mbuild_runtime import Engine, InputError, MbuildError, SamplingParams
from mbuild_runtime.images.cache import EmbeddingCache
from mbuild_runtime.images.loader import InputImage
from support.images import asking, picture
from support.parity import GREEDY
from support.servers import eventually
from support.tools import WEATHER, assert_valid, assistant, call, record, result, user

IMAGES = [picture(60 + 31 * n, 150 - 17 * n, seed=n) for n in range(6)]
LARGEST = picture(420, 420)
CELL_BYTES = 80 * 4


async def finish(stream):
    return [delta async for delta in stream][-1].result


def together(*streams):
    async def gather():
        return await asyncio.gather(*map(finish, streams))

    return asyncio.run(gather())


def test_a_second_question_encodes_nothing_and_another_image_hits_nothing(engine):
    first = engine.chat(asking(LARGEST, "One?"), GREEDY)
    second = engine.chat(asking(LARGEST, "Two?"), GREEDY)
    moved = engine.chat(asking("Elsewhere", LARGEST, "Three?"), GREEDY)
    assert (second.cached_tokens, moved.cached_tokens, engine.stats().encoded_images) == (240, 0, 1)

    LARGEST.putpixel((419, 419), (1, 2, 3))
    other = engine.chat(asking(LARGEST, "One?"), GREEDY)
    assert other.prompt_token_ids == first.prompt_token_ids
    assert (other.cached_tokens, engine.stats().encoded_images) == (0, 2)
    assert other.logprobs != first.logprobs


def test_any_mix_is_bit_identical_to_a_solo_run(small):
    generator = random.Random(0)
    chats = [
        asking(*generator.choices([*IMAGES, "some text", "more"], k=generator.randint(1, 3)))
        for _ in range(24)
    ]
    params = replace(GREEDY, max_tokens=40)
    with Engine(small.engine, prefix_cache=False, threads=1) as engine:
        solo = [engine.chat(chat, params).logprobs for chat in chats]

    tight = {
        "kv_cache_bytes": 11 * 4096,
        "image_cache_bytes": 90 * CELL_BYTES,
        "max_batch_tokens": 5,
    }
    for options in ({}, tight):
        with Engine(small.engine, **options) as engine:
            results = together(*(engine.stream_chat(chat, params) for chat in chats))
            stats = engine.stats()
        assert [each.logprobs for each in results] == solo
        assert (stats.used_pages, stats.waiting) == (0, 0)
        assert (stats.encoded_images > len(IMAGES)) == (stats.preemptions > 0) == bool(options)


def test_a_stream_goes_on_while_an_image_is_encoded(small):
    async def scenario(engine):
        running = engine.stream([5], SamplingParams(max_tokens=2000, ignore_eos=True))
        await anext(running)
        await finish(engine.stream_chat(asking(LARGEST), SamplingParams(max_tokens=1)))
        await running.aclose()

    events = []
    with Engine(small.engine, max_batch_tokens=8) as engine:
        executor = engine._runner.loop._executor
        forward, encode = executor.forward, executor.encoder.encode

        def slices(patches):
            inner = encode(patches)
            while True:
                try:
                    events.append(flops := next(inner))
                except StopIteration as end:
                    return end.value
                yield flops

        executor.encoder.encode = slices
        executor.forward = lambda *step: (events.append("step"), forward(*step))
        asyncio.run(scenario(engine))
    stalls = [0]
    for event in events:
        stalls = [*stalls, 0] if event == "step" else [*stalls[:-1], stalls[-1] + event]
    assert 0 < max(stalls) < sum(stalls) / 4


def test_cancelling_frees_the_image_cache(small):
    async def abandon(engine, seed):
        reading = asyncio.create_task(finish(engine.stream_chat(asking(picture(420, 420, seed)))))
        await asyncio.sleep(seed / 1000)
        reading.cancel()
        await asyncio.wait([reading])

    with Engine(small.engine, image_cache_bytes=225 * CELL_BYTES, max_batch_tokens=1) as engine:
        for seed in range(20):
            asyncio.run(abandon(engine, seed))
        assert engine.chat(asking(LARGEST), GREEDY).token_ids
        eventually(lambda: engine.stats().used_pages == engine.stats().waiting == 0)
        with pytest.raises(InputError, match="raise image_cache_bytes"):
            engine.chat(asking(LARGEST, IMAGES[0]), GREEDY)


def test_the_cache_evicts_the_least_recently_used_image_that_is_not_pinned():
    cache = EmbeddingCache(capacity=6)
    assert cache.pin({b"pinned": 2, b"old": 2, b"recent": 2})
    for key in (b"pinned", b"old", b"recent"):
        cache.put(key, np.zeros((2, 1), np.float32))
    assert not cache.pin({b"new": 2})
    cache.unpin(b"old")
    cache.unpin(b"recent")
    assert cache.pin({b"new": 2})
    cache.unpin(b"new")
    assert cache.pin({b"old": 2, b"recent": 2})
    assert [cache.is_pending(key) for key in (b"pinned", b"old", b"recent")] == [False, True, False]


def test_a_failure_to_resize_ends_only_its_request(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(InputImage, "pixels", lambda *_: bytes(2**62))
        with pytest.raises(MbuildError, match="MemoryError"):
            engine.chat(asking(LARGEST), GREEDY)
    assert engine.chat(asking(LARGEST), GREEDY).token_ids


def test_images_tools_grammars_and_text_share_a_batch(engine):
    sampled, schema = SamplingParams(seed=0, max_tokens=300), record(cat={"const": True})
    called, structured, plain = together(
        engine.stream_chat(asking(IMAGES[0]), sampled, tools=[WEATHER], tool_choice="required"),
        engine.stream_chat(asking(IMAGES[1]), replace(sampled, json_schema=schema)),
        engine.stream([5, 6], GREEDY),
    )
    assert_valid(called.tool_calls[0].name, called.tool_calls[0].arguments)
    assert structured.text.replace(" ", "") == '{"cat":true}'
    assert [plain] == engine.generate([5, 6], GREEDY)


def test_an_image_in_a_tool_result_is_shown_after_the_results(engine):
    [shown] = asking(IMAGES[0])
    opening = [user("Look"), assistant(None, call("aaaaaaaa1"), call("bbbbbbbb2"))]
    sent = [*opening, result("aaaaaaaa1", shown["content"]), result("bbbbbbbb2")]
    meant = [*opening, result("aaaaaaaa1", "The image is in the next message."), sent[-1], shown]
    assert engine.chat(sent, GREEDY).logprobs == engine.chat(meant, GREEDY).logprobs
