"""Tests that a stream whose reader falls behind is paused, and that its output does not change."""

import asyncio

import pytest

from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.engine import stream
from support.servers import eventually

SAMPLED = SamplingParams(seed=3, max_tokens=600, logprobs=2, ignore_eos=True, frequency_penalty=0.1)


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"speculate": "ngram"}], ids=str)
def test_a_paused_stream_holds_no_pages_and_loses_nothing(windowed_engine, monkeypatch, options):
    monkeypatch.setattr(stream, "MAX_UNREAD_BYTES", 2**16)

    async def read_with_pauses(engine):
        deltas = []
        async for delta in engine.stream([5, 6, 5, 6], SAMPLED):
            deltas.append(delta)
            if len(deltas) in (1, 300):
                eventually(lambda: engine._runner.loop.paused_requests == 1)
                assert engine.generate([7], SamplingParams(max_tokens=2))[0].token_ids
                assert engine.stats().used_pages == 0
        return deltas

    with Engine(windowed_engine, threads=1, **options) as engine:
        deltas = asyncio.run(read_with_pauses(engine))
        [expected] = engine.generate([5, 6, 5, 6], SAMPLED)
    assert [row for delta in deltas for row in delta.logprobs] == expected.logprobs
    assert deltas[-1].result.token_ids == expected.token_ids
