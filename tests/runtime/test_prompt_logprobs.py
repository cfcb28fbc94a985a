"""A prompt's log-probabilities agree with transformers', however the prompt is scheduled."""

import asyncio
from dataclasses import replace

import pytest

from mbuild_runtime import Engine, InputError, SamplingParams
from support.images import IMAGE_GAP, asking, picture
from support.miniature import WINDOW
from support.parity import BF16_GAP, GREEDY, prompt_gap, random_prompts

SCORED = replace(GREEDY, prompt_logprobs=3, max_tokens=40)
PROMPTS = random_prompts(300, 3 * WINDOW + 1, 2, 70)


@pytest.fixture(scope="module")
def alone(windowed_engine):
    with Engine(windowed_engine, prefix_cache=False) as engine:
        return [engine.generate(prompt, SCORED)[0] for prompt in PROMPTS]


def outputs(results):
    return [(result.prompt_logprobs, result.token_ids, result.logprobs) for result in results]


def test_they_agree_with_transformers(windowed, alone):
    assert max(prompt_gap(windowed.model, result) for result in alone) < BF16_GAP
    no_windows = windowed.altered(layer_types=["full_attention"] * 4)
    assert prompt_gap(no_windows, alone[0]) > BF16_GAP
    for row in alone[0].prompt_logprobs[1:]:
        assert len(row) in (3, 4)
        assert list(row.values()) == sorted(row.values(), reverse=True)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_tokens": 1},
        {"max_batch_tokens": 7, "speculate": "ngram"},
        {"max_batch_tokens": 4096},
    ],
    ids=str,
)
def test_chunks_and_a_warm_cache_change_nothing(windowed_engine, alone, options):
    with Engine(windowed_engine, **options) as engine:
        cold, warm = (engine.generate(PROMPTS, SCORED) for _ in range(2))
    assert outputs(cold) == outputs(warm) == outputs(alone)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_prompt_that_is_preempted_halfway_is_scored_once(windowed_engine, alone, prefix_cache):
    """The older request decodes for longer than the prefill takes, and grows into its pages."""
    options = {"kv_cache_bytes": 40 * 2048, "max_batch_tokens": 2, "prefix_cache": prefix_cache}
    with Engine(windowed_engine, **options) as engine:
        _, scored = engine.generate([[5], PROMPTS[0]], [replace(GREEDY, max_tokens=300), SCORED])
        assert engine.stats().preemptions
    assert outputs([scored]) == outputs(alone[:1])


def test_a_reply_scores_as_it_was_sampled(windowed_engine, alone):
    whole = alone[1].prompt_token_ids + alone[1].token_ids
    with Engine(windowed_engine) as engine:
        [scored] = engine.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=5))
        [plain] = engine.generate(whole, SamplingParams(max_tokens=1))
    assert scored.prompt_logprobs[-SCORED.max_tokens :] == alone[1].logprobs
    assert (plain.prompt_logprobs, plain.cached_tokens > 0) == (None, True)


def test_sampling_settings_do_not_touch_them_nor_they_the_sample(windowed_engine, alone):
    params = SamplingParams(seed=1, max_tokens=9, repetition_penalty=2, logit_bias={30: 4})
    with Engine(windowed_engine) as engine:
        plain, scored = engine.generate(
            [PROMPTS[3]] * 2, [params, replace(params, prompt_logprobs=0)]
        )
    assert scored.token_ids == plain.token_ids
    rows = zip(PROMPTS[3][1:], alone[3].prompt_logprobs[1:], strict=True)
    assert scored.prompt_logprobs == [None, *({token: row[token]} for token, row in rows)]


def test_a_stream_has_them_in_its_first_delta(windowed_engine, alone):
    async def read(engine, prompt):
        return [delta.prompt_logprobs async for delta in engine.stream(prompt, SCORED)]

    with Engine(windowed_engine) as engine:
        first, *rest = asyncio.run(read(engine, PROMPTS[3]))
        assert (first, set(rest)) == (alone[3].prompt_logprobs, {None})
        assert asyncio.run(read(engine, [5]))[0] == [None]
        with pytest.raises(InputError, match="prompt_logprobs must be an integer from 0 to"):
            engine.generate([5], SamplingParams(prompt_logprobs=10**6))


def test_a_prompt_with_an_image(vision_model):
    small, messages = vision_model("small-3.1"), asking("Look:", picture(70, 60), "What is it?")
    with Engine(small.engine, max_batch_tokens=5) as engine:
        result = engine.chat(messages, replace(SCORED, max_tokens=1))
    images = small.image_arguments(messages, result)
    assert prompt_gap(small.miniature.model, result, **images) < IMAGE_GAP
