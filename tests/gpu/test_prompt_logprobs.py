"""A GPU engine scores a prompt in slices, while another request decodes one step ahead."""

from dataclasses import replace

from mbuild_runtime import Engine
from support.gpu_models import MODELS, PARAMS, SMALL
from support.parity import BF16_GAP, assert_agrees, prompt_gap, random_prompts


def test_they_agree_with_transformers(built, use_gpu, own_sku):
    use_gpu(own_sku)
    miniature, _, folder = built("windows", own_sku)
    params = [replace(PARAMS, max_tokens=4), replace(PARAMS, max_tokens=2, prompt_logprobs=1)]
    with Engine(folder, **SMALL) as engine:  # it has 16 rows of logits
        results = engine.generate(random_prompts(3, 36), params)
    assert prompt_gap(miniature.model, results[1]) < BF16_GAP
    assert prompt_gap(miniature.altered(**MODELS["windows"][-1]), results[1]) > BF16_GAP
    assert_agrees(miniature.model, results, BF16_GAP)
