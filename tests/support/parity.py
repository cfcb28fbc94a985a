"""Measures the gap between an engine's log-probabilities and those of transformers in float32."""

import random

import torch
from transformers import AutoConfig

from mbuild_runtime import SamplingParams
from support.miniature import VOCABULARY, loader

# BF16 rounding costs about 0.02 and FP8 activations 0.07. A wrong window or scale costs far more.
BF16_GAP, FP8_GAP = 0.08, 0.15
LARGEST_GAP_FACTOR = 4
"""No single log-probability may be off by more than this many times the limit on the mean."""
GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=5, ignore_eos=True)


def random_prompts(*lengths, seed=0, vocabulary=VOCABULARY):
    """Token ids start at 20, which avoids the image tokens."""
    generator = random.Random(seed)
    return [[generator.randrange(20, vocabulary) for _ in range(length)] for length in lengths]


def load_reference(folder):
    """Loads a checkpoint with transformers, which applies the FP8 scales for itself."""
    config = AutoConfig.from_pretrained(folder)
    if quantization := getattr(config, "quantization_config", None):
        quantization["dequantize"] = True
    auto = loader(config.to_dict())
    return auto.from_pretrained(folder, config=config, dtype=torch.float32).float()


def _differences(model, result, **images):
    """Returns, for each generated token, the gap of every log-probability that was reported."""
    tokens = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    with torch.inference_mode():
        logits = model(
            tokens, logits_to_keep=len(result.token_ids), use_cache=False, **images
        ).logits[0]
    return [
        (row[list(ours)] - torch.tensor(list(ours.values()))).abs()
        for row, ours in zip(logits.float().log_softmax(-1), result.logprobs, strict=True)
    ]


def prompt_gap(model, result, **images):
    """Returns the mean gap of the prompt's log-probabilities, and checks their form."""
    tokens, (first, *rows) = result.prompt_token_ids, result.prompt_logprobs
    assert first is None
    assert all(token in row for token, row in zip(tokens[1:], rows, strict=True))
    with torch.inference_mode():
        expected = model(torch.tensor([tokens]), use_cache=False, **images).logits[0].float()
    found = [
        (row[list(ours)] - torch.tensor(list(ours.values()))).abs()
        for row, ours in zip(expected[:-1].log_softmax(-1), rows, strict=True)
    ]
    return torch.cat(found).mean().item()


def gaps(model, result, **images):
    """Returns the mean gap at each generated token."""
    return [each.mean().item() for each in _differences(model, result, **images)]


def mean_gap(model, results):
    return torch.tensor([gap for result in results for gap in gaps(model, result)]).mean().item()


def assert_agrees(model, results, limit, images=None):
    """Bounds the mean gap by `limit`, and the largest too, since a mean can hide one wrong token.

    `images` holds the image arguments of the model for each result.
    """
    found = []
    for result, arguments in zip(results, images or [{}] * len(results), strict=True):
        found += _differences(model, result, **arguments)
    mean = torch.stack([each.mean() for each in found]).mean().item()
    largest = torch.cat(found).max().item()
    assert mean < limit, f"the mean gap is {mean:.3f}"
    assert largest < LARGEST_GAP_FACTOR * limit, f"the largest gap is {largest:.3f}"
