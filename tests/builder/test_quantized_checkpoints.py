"""FP8 checkpoints that the real quantizers wrote, and the scales of an FP8 KV cache."""

import json
import re
import shutil

import pytest
import torch
import transformers

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.locate import locate
from mbuild_runtime import Engine, MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from support.cli import compile_engine, mbuild, refusal
from support.kv_scales import drop_kv_scales, save_with_kv_scales
from support.layouts import edit_json, edit_tensors, save_hugging_face, to_native
from support.miniature import Miniature, published
from support.parity import (
    BF16_GAP,
    FP8_GAP,
    GREEDY,
    assert_agrees,
    mean_gap,
    random_prompts,
)
from support.quantizers import save_compressed, scheme, weights_only_reference

PROMPTS = random_prompts(70, 33)


def generate(engine):
    with Engine(engine) as opened:
        return opened.generate(PROMPTS, GREEDY)


def streamed(folder, **options):
    """Returns the bytes that an engine's weights would hold, with no need to trace it."""
    stream = Checkpoint(locate(str(folder), weights=True), **options).stream()
    return [(name, rows.flatten().view(torch.uint8).tolist()) for name, rows in stream]


@pytest.fixture(scope="module")
def dense():
    return Miniature("mistral-7b-v0.3", num_hidden_layers=2)


def test_each_group_and_a_quantized_head_agree_with_transformers(dense, tmp_path):
    schemes = [
        scheme("FP8_DYNAMIC", r"re:.*\.[qkv]_proj", "lm_head"),
        scheme("FP8", "re:.*o_proj", "re:.*gate_proj"),  # up_proj stays in BF16
        scheme("FP8_DYNAMIC", "re:.*down_proj", input_activations=None),
    ]
    folder = save_compressed(dense.model, tmp_path / "hf", *schemes, ignore=[])
    spec = EngineFolder(compile_engine(folder, tmp_path / "engine")).spec
    formats = [*spec.layers[1].weight_formats.values(), spec.head_format]
    assert formats == ["fp8", "fp8_static", "fp8_static+bf16", "fp8", "fp8"]
    assert Checkpoint(locate(str(folder), weights=False)).spec == spec
    results = generate(tmp_path / "engine")
    assert_agrees(weights_only_reference(folder), results, 0.03)
    assert mean_gap(dense.model, results) > 0.03


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC"])
def test_params_json_may_hold_a_compressed_tensors_block(dense, preset, tmp_path):
    folder = save_compressed(dense.model, tmp_path / "hf", scheme(preset))
    block = json.loads((folder / "config.json").read_text())["quantization_config"]
    native = to_native(folder, tmp_path / "native", dense.params | {"quantization": block})
    assert streamed(native) == streamed(folder)


@pytest.mark.parametrize("family", ["devstral-2", "small-3.1-fp8"])
def test_the_tensors_decide_where_mistrals_block_names_no_activation_scheme(family, tmp_path):
    miniature = Miniature(family, num_hidden_layers=1)
    folder = save_hugging_face(miniature, tmp_path / "hf")
    miniature.family = family.removesuffix("-fp8")
    params = miniature.params | {"quantization": {"qformat_weight": "fp8_e4m3"}}
    assert streamed(to_native(folder, tmp_path / "native", params)) == streamed(folder)


FP8_CONFIGS = {
    "fp8_static": transformers.FineGrainedFP8Config("static", None, expert_dtype="fp4"),
    "fp8": transformers.FineGrainedFP8Config("dynamic", None, modules_to_convert=["q_proj"]),
    "fp8 ": transformers.FbgemmFp8Config(modules_to_not_convert=["lm_head"]),
}


def spec_for(folder, quantization):
    transformers.MistralConfig(quantization_config=quantization).save_pretrained(folder)
    return Checkpoint(locate(str(folder), weights=False)).spec


@pytest.mark.parametrize("name", FP8_CONFIGS)
def test_transformers_fp8_configs_are_read(name, tmp_path):
    assert spec_for(tmp_path, FP8_CONFIGS[name]).layers[0].gate_up == name.strip()


def test_modelopts_config_is_read(tmp_path):
    block = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["model.layers.1.*"]}
    spec = spec_for(tmp_path, block | {"producer": {"name": "modelopt"}})
    assert [layer.gate_up for layer in spec.layers[:2]] == ["fp8_static", "bf16"]


def test_a_rotated_checkpoint_is_refused(tmp_path):
    block = published("small-3.1-fp8")["quantization_config"]
    assert spec_for(tmp_path, block | {"sparsity_config": {"format": "dense"}})
    with pytest.raises(MbuildError, match="transform_config is"):
        spec_for(tmp_path, block | {"transform_config": {"config_groups": {"u": {}}}})


def test_a_zero_point_must_be_zero(dense, tmp_path):
    folder = save_compressed(dense.model, tmp_path, scheme("FP8"))
    clean, name = streamed(folder), "model.layers.0.mlp.up_proj.weight_zero_point"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.zeros(1)}))
    assert streamed(folder) == clean
    edit_tensors(folder, lambda tensors: tensors[name].fill_(3))
    with pytest.raises(MbuildError, match=f"no place: {name}"):
        streamed(folder)


@pytest.mark.parametrize(
    ("family", "presets", "strategy"),
    [("mistral-7b-v0.3", ["FP8"], "tensor"), ("draft", [], "attn_head")],
)
def test_an_fp8_cache_uses_the_checkpoints_scales(family, presets, strategy, tmp_path):
    schemes = map(scheme, presets)
    _, folder = save_with_kv_scales(family, tmp_path / "hf", *schemes, strategy=strategy)
    reference = weights_only_reference(folder)
    said = mbuild("compile", folder, "-o", tmp_path / "e", "--kv-dtype", "fp8").stderr
    assert "will use the checkpoint's key and value scales" in said
    assert_agrees(reference, generate(tmp_path / "e"), BF16_GAP)

    edit_tensors(folder, drop_kv_scales)
    unscaled = compile_engine(folder, tmp_path / "unscaled", "--prebuilt", tmp_path / "e")
    assert mean_gap(reference, generate(unscaled)) > 2 * FP8_GAP


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    return save_with_kv_scales("mistral-7b-v0.3", tmp_path_factory.mktemp("scaled"))


def test_a_bf16_cache_leaves_the_scales_out(scaled, tmp_path):
    miniature, folder = scaled
    said = mbuild("compile", folder, "-o", tmp_path).stderr
    assert "which --kv-dtype fp8 would use" in said
    assert_agrees(miniature.model, generate(tmp_path), BF16_GAP)


@pytest.mark.parametrize(
    "name", [r"attn.\1_scale", r"\1_proj.\1_scale", r"\1_proj.output_scale", "native"]
)
def test_each_name_of_the_kv_scales(scaled, name, tmp_path):
    miniature, folder = scaled

    def rename(tensors):
        new = r"\1_fake_quantizer.qscale_act" if name == "native" else name
        for old in list(tensors):
            tensors[re.sub(r"([kv])_scale$", new, old)] = tensors.pop(old)

    edit_tensors(renamed := shutil.copytree(folder, tmp_path / "hf"), rename)
    if name == "native":
        renamed = to_native(renamed, tmp_path / "native", miniature.params)
    assert streamed(renamed, kv_dtype="fp8") == streamed(folder, kv_dtype="fp8") != streamed(folder)


def test_unusable_kv_scales(scaled, tmp_path):
    folder, name = shutil.copytree(scaled[1], tmp_path / "hf"), "model.layers.1.self_attn.v_scale"
    edit_tensors(folder, lambda tensors: tensors[name].zero_())
    assert f"{name} is 0" in refusal("compile", folder, "-o", tmp_path / "e", "--kv-dtype", "fp8")

    block = json.loads((folder / "config.json").read_text())["quantization_config"]
    block["kv_cache_scheme"]["type"] = "int"
    edit_json(folder / "config.json", quantization_config=block)
    assert streamed(folder, kv_dtype="fp8") == streamed(scaled[1])
