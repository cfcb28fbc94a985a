"""Tests the GPU sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers as hf

from mbuild_plugins.gpu.launchers.sampling import sampling_launches
from mbuild_runtime import SamplingParams
from mbuild_runtime.executors.gpu.sampler import GpuSampler, SamplingState
from support.tensors import noise

VOCABULARY = 5001  # more than one block, and not a multiple of 32
LOGITS = noise(1, VOCABULARY) * 3
PROMPT = LOGITS[0].topk(3).indices.tolist()


def sample(rig, states, masks=None, logits=LOGITS):
    sampler = GpuSampler(
        rig.device, sampling_launches(rig.config, VOCABULARY), len(states), VOCABULARY
    )
    rows = rig.put(logits.expand(len(states), -1))
    sampler.start(rows.address, states, masks or [None] * len(states))
    return sampler.collect()


def new_state(**settings):
    return SamplingState(PROMPT, SamplingParams(**settings), VOCABULARY)


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 6}, [hf.TopKLogitsWarper(6)]),
        ({"top_k": 3, "min_p": 0.1}, [hf.TopKLogitsWarper(3), hf.MinPLogitsWarper(0.1)]),
        ({"top_p": 0.999, "min_p": 1e-4}, [hf.TopPLogitsWarper(0.999), hf.MinPLogitsWarper(1e-4)]),
        ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        (
            {"logit_bias": {3: 12.0}, "repetition_penalty": 1.3, "top_k": 40, "top_p": 0.7},
            [
                hf.SequenceBiasLogitsProcessor([[[3], 12.0]]),
                hf.RepetitionPenaltyLogitsProcessor(1.3),
                hf.TopKLogitsWarper(40),
                hf.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_a_draw_inverts_the_distribution(rig, settings, processors):
    scores = hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), LOGITS.clone())
    probabilities = scores[0].double().softmax(0)
    for seed, drawn in enumerate(sample(rig, [new_state(seed=s, **settings) for s in range(8)])):
        uniform = new_state(seed=seed).next_settings()[-1]
        before, own = probabilities[: drawn.token].sum(), probabilities[drawn.token]
        assert own > 0
        assert before - 1e-5 <= uniform <= before + own + 1e-5


def test_penalties_follow_the_output(rig):
    state = new_state(temperature=0, presence_penalty=0.3, frequency_penalty=0.25)
    counts = torch.zeros(VOCABULARY)
    for _ in range(12):
        [drawn] = sample(rig, [state])
        assert drawn.token == (LOGITS[0] - 0.3 * (counts > 0) - 0.25 * counts).argmax()
        counts[drawn.token] += 1
    assert 1 < counts.max() < 12


@pytest.mark.parametrize("reverse", [False, True])
def test_masks_and_raw_logprobs_in_one_batch(rig, reverse):
    if rig.driver:
        rig.driver.reverse = reverse
    allowed = np.zeros(-(-VOCABULARY // 32) * 32, bool)
    allowed[[31, VOCABULARY - 1]] = True
    mask = np.packbits(allowed, bitorder="little").view(np.int32)
    states = [
        new_state(temperature=0),
        new_state(temperature=0, logprobs=3),
        new_state(logprobs=0, logit_bias={31: -100}),
        new_state(),
    ]
    plain, masked, biased, stuck = sample(rig, states, [None, mask, mask, mask * 0])
    assert (plain.token, plain.logprobs) == (PROMPT[0], [])
    assert masked.token == max([31, VOCABULARY - 1], key=lambda token: LOGITS[0, token])
    assert (biased.token, stuck.token) == (VOCABULARY - 1, -1)
    for drawn, ids in ((masked, [*PROMPT, masked.token]), (biased, [biased.token])):
        assert [token for token, _ in drawn.logprobs] == ids
        expected = LOGITS[0].log_softmax(0)[ids].tolist()
        assert [value for _, value in drawn.logprobs] == pytest.approx(expected, abs=1e-4)


def test_ties_go_to_the_lower_id_and_nan_gives_no_token(rig):
    logits = torch.zeros(2, VOCABULARY)
    logits[0, [4500, 7, 404]], logits[1, 9] = 1, torch.nan
    tied, broken = sample(rig, [new_state(temperature=0, logprobs=4), new_state()], logits=logits)
    assert [token for token, _ in tied.logprobs] == [7, 404, 4500, 0, 7]
    assert broken.token == -1
