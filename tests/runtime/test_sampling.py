"""Tests the CPU sampler against transformers' logits processors."""

from collections import Counter

import pytest
import torch
import transformers as hf

from mbuild_runtime import Engine, InputError, SamplingParams
from mbuild_runtime.executors.sampling import SamplingOptions
from support.miniature import VOCABULARY
from support.parity import random_prompts

[PROMPT] = random_prompts(40)
DRAWS = 3000


@pytest.fixture(scope="module")
def engine(windowed_engine):
    with Engine(windowed_engine) as opened:
        yield opened


def dense(logprobs):
    return torch.tensor([[logprobs[token] for token in range(VOCABULARY)]])


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 6}, [hf.TopKLogitsWarper(6)]),
        ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2, "top_k": 20, "top_p": 0.7, "logit_bias": {3: 9.0}},
            [
                hf.SequenceBiasLogitsProcessor([[[3], 9.0]]),
                hf.TemperatureLogitsWarper(2.0),
                hf.TopKLogitsWarper(20),
                hf.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution(engine, settings, processors):
    [raw] = engine.generate(PROMPT, SamplingParams(max_tokens=1, logprobs=VOCABULARY, **settings))
    scores = hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), dense(raw.logprobs[0]))
    expected = scores[0].softmax(0) * DRAWS
    params = [SamplingParams(max_tokens=1, seed=seed, **settings) for seed in range(DRAWS)]
    drawn = Counter(result.token_ids[0] for result in engine.generate([PROMPT] * DRAWS, params))
    counts = torch.tensor([drawn[token] for token in range(VOCABULARY)])
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 3).all()


def test_presence_and_frequency_penalties(engine):
    params = SamplingParams(
        max_tokens=60,
        temperature=0,
        presence_penalty=-0.7,
        frequency_penalty=0.4,
        logprobs=VOCABULARY,
        ignore_eos=True,
    )
    [result] = engine.generate(PROMPT, params)
    counts = torch.zeros(VOCABULARY)
    for token, logprobs in zip(result.token_ids, result.logprobs, strict=True):
        assert token == (dense(logprobs)[0] + 0.7 * (counts > 0) - 0.4 * counts).argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_repetition_penalty(engine, windowed):
    def greedy(penalty):
        params = SamplingParams(max_tokens=30, temperature=0, repetition_penalty=penalty)
        return engine.generate(PROMPT, params)[0].token_ids

    tokens = torch.tensor([PROMPT + greedy(0.5)])
    logits = windowed.model(tokens).logits.detach()
    for length in range(len(PROMPT), tokens.shape[1]):
        scores = hf.RepetitionPenaltyLogitsProcessor(0.5)(tokens[:, :length], logits[:, length - 1])
        assert scores[0, tokens[0, length]] > scores.max() - 0.2  # a near tie may go either way
    assert greedy(0.5) != greedy(1)


def test_a_seed_fixes_the_tokens_and_no_seed_does_not(engine):
    params = [SamplingParams(max_tokens=20, seed=s, ignore_eos=True) for s in (5, 5, 6, None, None)]
    tokens = [tuple(result.token_ids) for result in engine.generate([PROMPT] * 5, params)]
    assert tokens[0] == tokens[1]
    assert len(set(tokens)) == 4


def test_options_are_normalized_for_every_executor():
    def options(**settings):
        return SamplingOptions.of(SamplingParams(**settings), vocab_size=10)

    assert [options(top_k=k).top_k for k in (-1, 0, 9, 10, 2**70)] == [0, 0, 9, 0, 0]
    assert [options(logprobs=n).logprobs for n in (None, 0, 3)] == [-1, 0, 3]
    assert options(seed=-1).seed == 2**64 - 1
    assert options().seed != options().seed


def test_stop_tokens_and_the_end_token(engine):
    def run(token, **settings):
        params = SamplingParams(max_tokens=3, logit_bias={token: 100}, **settings)
        [result] = engine.generate(PROMPT, params)
        return result.token_ids, result.finish_reason

    assert run(2) == ([2], "stop")
    assert run(2, ignore_eos=True) == ([2, 2, 2], "length")
    assert run(9, stop_token_ids=[9], ignore_eos=True) == ([9], "stop")


@pytest.mark.parametrize(
    "settings",
    [
        {"max_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"seed": "1"},
        {"stop": [""]},
        {"logit_bias": {"a": 1}},
        {"stop_token_ids": 3},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        SamplingParams(**settings)
