"""How far an engine's log-probabilities are from those of transformers in float32."""

import random

import torch
from transformers import AutoConfig

from mbuild_runtime import SamplingParams
from support.miniature import VOCABULARY, loader

# BF16 rounding costs about 0.02 and FP8 activations 0.07. A wrong window or scale costs far more.
BF16_GAP, FP8_GAP = 0.08, 0.15
GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=5, ignore_eos=True)


def random_prompts(*lengths, seed=0, vocabulary=VOCABULARY):
    """From 20 on, clear of the image tokens."""
    generator = random.Random(seed)
    return [[generator.randrange(20, vocabulary) for _ in range(length)] for length in lengths]


def load_reference(folder):
    """transformers reads the files for itself, FP8 scales included."""
    config = AutoConfig.from_pretrained(folder)
    if quantization := getattr(config, "quantization_config", None):
        quantization["dequantize"] = True
    auto = loader(config.to_dict())
    return auto.from_pretrained(folder, config=config, dtype=torch.float32).float()


def gaps(model, result, **images):
    """For each generated token, the mean gap over the tokens that the engine reported."""
    tokens = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    with torch.inference_mode():
        logits = model(
            tokens, logits_to_keep=len(result.token_ids), use_cache=False, **images
        ).logits[0]
    return [
        (row[list(ours)] - torch.tensor(list(ours.values()))).abs().mean().item()
        for row, ours in zip(logits.float().log_softmax(-1), result.logprobs, strict=True)
    ]


def mean_gap(model, results):
    return torch.tensor([gap for result in results for gap in gaps(model, result)]).mean().item()
