"""Compiled miniatures against transformers. Every control is a wrong reference that must fail."""

import copy

import pytest

from mbuild_runtime import Engine, SamplingParams
from support.cli import compile_engine
from support.layouts import (
    edit_tensors,
    save_hugging_face,
    save_native,
    stored_weights_in,
    with_fp8_weights,
)
from support.miniature import WINDOW, YARN_LENGTH, Miniature
from support.parity import (
    BF16_GAP,
    FP8_GAP,
    GREEDY,
    assert_agrees,
    gaps,
    load_reference,
    mean_gap,
    random_prompts,
)
from support.real_models import COMMITS, SMOLLM_360M, at_its_commit

PROMPTS = random_prompts(5 * WINDOW + 1, 7 * YARN_LENGTH - 4, 13 * YARN_LENGTH)
OTHER_THETA = {"rope_theta": 100.0}
CONTROLS = {
    "small-3.1": [OTHER_THETA, {"sliding_window": WINDOW}],
    "small-3.1-fp8": [OTHER_THETA],
    "ministral-8b": [
        {"layer_types": ["sliding_attention"] * 4},
        {"layer_types": ["full_attention"] * 4},
        {"sliding_window": WINDOW + 1},
    ],
    "ministral-3": [{"llama_4_scaling_beta": 0.0}, {"factor": 1.0}, {"mscale_all_dim": 0.0}],
    "devstral-small-2": [{"llama_4_scaling_beta": 0.0}, {"factor": 1.0}],
    "devstral-2": [{"mscale_all_dim": 1.0}, {"factor": 1.0}],
    "pixtral": [OTHER_THETA],
    "draft": [
        OTHER_THETA,
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0},
    ],
    "llama": [OTHER_THETA],
}
ONE_LAYOUT = ("small-3.1-fp8", "draft", "llama")
CASES = [(family, "hf") for family in CONTROLS]
CASES += [(family, "native") for family in CONTROLS if family not in ONE_LAYOUT]


def generate(engine, **options):
    with Engine(engine, **options) as opened:
        return opened.generate(PROMPTS, GREEDY)


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_miniature_agrees_with_transformers(family, layout, tmp_path):
    miniature = Miniature(family)
    hugging_face = save_hugging_face(miniature, tmp_path / "hf")
    checkpoint = hugging_face if layout == "hf" else save_native(miniature, tmp_path / "native")
    results = generate(compile_engine(checkpoint, tmp_path / "engine"))

    limit = FP8_GAP if "quantization_config" in miniature.config else BF16_GAP
    assert_agrees(load_reference(hugging_face), results, limit)
    for control in CONTROLS[family]:
        assert mean_gap(miniature.altered(**control), results) > limit, control
    if limit == FP8_GAP:
        # The CPU never rounds activations, and neither does this reference.
        stored_weights_in(miniature.model, hugging_face)
        assert_agrees(miniature.model, results, BF16_GAP)


def test_each_kernel_version_agrees(windowed, windowed_engine, kernels):
    results = generate(windowed_engine, executor=kernels)
    assert_agrees(windowed.model, results, BF16_GAP)
    assert mean_gap(windowed.altered(**OTHER_THETA), results) > BF16_GAP


def test_one_wrong_token_fails_although_the_mean_passes(windowed, windowed_engine):
    results = copy.deepcopy(generate(windowed_engine))
    results[0].logprobs[3][results[0].token_ids[3]] -= 0.5
    assert mean_gap(windowed.model, results) < BF16_GAP
    with pytest.raises(AssertionError, match="largest gap"):
        assert_agrees(windowed.model, results, BF16_GAP)


def test_quantize_fp8_stays_close_to_the_bf16_model(windowed, windowed_checkpoint, tmp_path):
    results = generate(compile_engine(windowed_checkpoint, tmp_path / "e", "--quantize", "fp8"))
    assert_agrees(with_fp8_weights(windowed.model), results, BF16_GAP)
    assert mean_gap(windowed.model, results) < FP8_GAP
    assert mean_gap(windowed.altered(**OTHER_THETA), results) > FP8_GAP


def test_an_fp8_cache_takes_half_the_bytes_and_stays_close(
    windowed, windowed_checkpoint, windowed_engine, tmp_path
):
    folder = compile_engine(windowed_checkpoint, tmp_path / "e", "--kv-dtype", "fp8")
    with (
        Engine(folder, kv_cache_bytes=2**20) as fp8,
        Engine(windowed_engine, kv_cache_bytes=2**20) as bf16,
    ):
        assert fp8.stats().total_pages == 2 * bf16.stats().total_pages
        results = fp8.generate(PROMPTS, GREEDY)
    assert mean_gap(windowed.model, results) < FP8_GAP
    assert mean_gap(windowed.altered(**OTHER_THETA), results) > FP8_GAP


def test_shards_and_new_prefixes_change_nothing(tmp_path):
    miniature = Miniature("small-3.1", num_hidden_layers=2)
    sharded = save_hugging_face(miniature, tmp_path / "sharded", shard_size="100KB")
    assert len(list(sharded.glob("model-*.safetensors"))) > 2

    def use_new_prefixes(tensors):
        for name in list(tensors):
            new = name.replace("language_model.model.", "language_model.")
            new = "lm_head.weight" if "lm_head" in name else f"model.{new}"
            tensors[new] = tensors.pop(name)

    renamed = save_hugging_face(miniature, tmp_path / "renamed")
    edit_tensors(renamed, use_new_prefixes)
    results = generate(compile_engine(sharded, tmp_path / "a"))
    assert results == generate(compile_engine(renamed, tmp_path / "b"))
    assert_agrees(miniature.model, results, BF16_GAP)


def test_every_step_across_a_short_window_matches_an_uncached_pass(tmp_path):
    miniature = Miniature("ministral-8b")
    miniature.config["sliding_window"] = 4
    engine = compile_engine(save_hugging_face(miniature, tmp_path / "hf"), tmp_path / "engine")
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=5, ignore_eos=True)
    with Engine(engine) as opened:
        [result] = opened.generate(random_prompts(2), params)
    assert max(gaps(miniature.model, result)) < BF16_GAP
    # The fourth token is the first to be predicted from a context that a window of 4 cuts.
    wider = gaps(miniature.altered(sliding_window=5), result)
    assert max(wider[:3]) < BF16_GAP < wider[3]


@pytest.mark.clients
def test_smollm2_360m_agrees_with_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    name = SMOLLM_360M
    params = SamplingParams(max_tokens=32, temperature=0, logprobs=5)
    with Engine(compile_engine(name, tmp_path / "engine", *at_its_commit(name))) as engine:
        results = [
            engine.chat([{"role": "user", "content": question}], params)
            for question in ("Why is the sky blue?", "Write a Python function that sorts a list.")
        ]
    model = AutoModelForCausalLM.from_pretrained(name, revision=COMMITS[name], dtype="float32")
    assert_agrees(model, results, 0.1)
    model.model.rotary_emb.inv_freq *= 2
    assert mean_gap(model, results) > 0.1
