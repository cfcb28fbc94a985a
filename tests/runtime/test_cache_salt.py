"""Requests share cached prompts and images only if they have the same `cache_salt`."""

from mbuild_runtime import Engine, SamplingParams
from support.images import asking, picture
from support.parity import random_prompts

SALTS = ["a", "b", None, "a", "b", None]


def salted(salt):
    return SamplingParams(max_tokens=4, temperature=0, logprobs=0, cache_salt=salt)


def test_a_prefix_is_shared_within_a_salt_and_never_across(windowed_engine):
    [prompt] = random_prompts(40)
    with Engine(windowed_engine) as engine:
        results = [engine.generate(prompt, salted(salt))[0] for salt in SALTS]
    assert [result.cached_tokens for result in results] == [0, 0, 0, 32, 32, 32]
    assert all(result.logprobs == results[0].logprobs for result in results)


def test_a_preempted_request_keeps_its_salt(windowed_engine):
    prompts = random_prompts(40, 40)
    long = SamplingParams(max_tokens=100, ignore_eos=True, cache_salt="a")
    with Engine(windowed_engine, kv_cache_bytes=26 * 2048) as engine:
        *_, preempted = engine.generate(prompts, long)
        assert engine.stats().preemptions
        whole = preempted.prompt_token_ids + preempted.token_ids
        assert engine.generate(whole, salted(None))[0].cached_tokens == 0


def test_an_image_is_encoded_once_for_each_salt(vision_model):
    with Engine(vision_model("small-3.1").engine) as engine:
        for salt in SALTS:
            engine.chat(asking(picture(70, 60)), salted(salt))
        assert engine.stats().encoded_images == 3
