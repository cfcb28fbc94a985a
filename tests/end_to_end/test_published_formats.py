"""Engines of quantized checkpoints, against transformers running the dequantized weights."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from mbuild_runtime import Engine
from mbuild_runtime.format.engine_folder import EngineFolder
from support.cli import compile_engine, mbuild
from support.images import IMAGE_GAP, IMG, asking, picture
from support.kv_scales import save_with_kv_scales, with_fp8_cache
from support.miniature import Miniature
from support.parity import BF16_GAP, GREEDY, assert_agrees, mean_gap, random_prompts
from support.quantizers import (
    FORMATS,
    WHOLE_GROUPS,
    named_scheme,
    save_compressed,
    save_in_format,
    weights_only_reference,
)
from support.stored_weights import FIXTURE_NAMES, FIXTURE_SIZES, FIXTURES, dequantized, opened

PROMPTS = random_prompts(70, 33, vocabulary=FIXTURE_SIZES["vocab_size"])
MIXED = {
    "int4-asym": ["re:.*q_proj", r"re:.*0\.mlp.down_proj"],
    "fp8-block": ["re:.*k_proj", r"re:.*1\.mlp.down_proj"],
    "int8-asym": ["re:.*v_proj"],
    "int4-channel": [r"re:.*0\.self_attn.o_proj"],
    "nvfp4": [r"re:.*1\.self_attn.o_proj", "re:.*gate_proj"],
    "int4": [r"re:.*0\.mlp.up_proj", "lm_head"],
    "int8-a8": ["Embedding"],
}


def generate(engine):
    with Engine(engine) as running:
        return running.generate(PROMPTS, GREEDY)


@pytest.fixture(scope="module")
def miniature():
    return Miniature("mistral-7b-v0.3", num_hidden_layers=2, **WHOLE_GROUPS)


@pytest.fixture(scope="module")
def mixed(miniature, tmp_path_factory):
    schemes = (named_scheme(name, *targets) for name, targets in MIXED.items())
    return save_compressed(miniature.model, tmp_path_factory.mktemp("mixed"), *schemes, ignore=[])


def test_mixed_formats_attach_to_an_engine_built_from_the_config(miniature, mixed, tmp_path):
    prebuilt = compile_engine(mixed, tmp_path / "prebuilt", "--no-weights")
    results = generate(compile_engine(mixed, tmp_path / "engine", "--prebuilt", prebuilt))
    assert_agrees(weights_only_reference(mixed), results, BF16_GAP)
    assert mean_gap(miniature.model, results) > 2 * BF16_GAP


def test_mixed_formats_on_two_ranks(mixed, tmp_path):
    results = generate(compile_engine(mixed, tmp_path, "--tp", 2))
    assert_agrees(weights_only_reference(mixed), results, BF16_GAP)


@pytest.mark.clients
@pytest.mark.parametrize("name", FORMATS)
def test_each_compressed_tensors_format_verifies(miniature, name, tmp_path):
    folder = save_in_format(miniature.model, tmp_path / "hf", name)
    engine = compile_engine(folder, tmp_path / "engine")
    assert_agrees(weights_only_reference(folder), generate(engine), BF16_GAP)
    mbuild("verify", engine, "--tokens", 48, "--against", "transformers")


@pytest.mark.clients
@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_auto_round_and_modelopt_verify(name, tmp_path):
    """test_published_weights.py shows that these dequantized weights are the writer's own."""
    folder = FIXTURES / name
    reference = Miniature.build(json.loads((folder / "config.json").read_text()))
    weights = load_file(folder / "model.safetensors")
    weights |= {f"{module}.weight": each for module, each in dequantized(opened(folder)).items()}
    reference.load_state_dict({key: weights[key] for key in reference.state_dict()})
    assert_agrees(reference, generate(compile_engine(folder, tmp_path)), BF16_GAP)
    mbuild("verify", tmp_path, "--tokens", 48, "--against", "transformers")


def test_kv_scales_fold_into_four_bit_weights(tmp_path):
    schemes = [named_scheme("int4-g16", "re:.*[ko]_proj"), named_scheme("nvfp4", "re:.*[qv]_proj")]
    _, folder = save_with_kv_scales("mistral-7b-v0.3", tmp_path / "hf", *schemes)
    engine = compile_engine(folder, tmp_path / "engine", "--kv-dtype", "fp8")
    assert_agrees(with_fp8_cache(weights_only_reference(folder)), generate(engine), BF16_GAP)


def test_images_with_a_quantized_encoder_and_decoder(vision_model, tmp_path):
    subject = vision_model("small-3.1")
    schemes = [
        named_scheme("int4-g16", "re:.*(vision_tower|projector).*(_proj|linear_.|merging_layer)$"),
        named_scheme("int4-channel"),
    ]
    folder = save_compressed(subject.miniature.model, tmp_path / "hf", *schemes, ignore=[])
    shutil.copy(subject.checkpoint / "tekken.json", folder)
    assert "dequantizing 17 weights" in mbuild("compile", folder, "-o", tmp_path / "e").stderr
    assert EngineFolder(tmp_path / "e").spec.layers[0].qkv == "int4_channel_bf16"
    chat = asking("What is this?", picture(97, 61))
    with Engine(tmp_path / "e") as engine:
        result = engine.chat(chat, replace(GREEDY, logit_bias={IMG: -100}))
    images = [subject.image_arguments(chat, result)]
    assert_agrees(weights_only_reference(folder), [result], IMAGE_GAP, images)
    assert opened(folder, text_only=True).spec.vision is None
