"""Quantized weights arrive as their writers dequantize them, with codes and scales unchanged."""

import functools
import json
import shutil

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config

from mbuild.checkpoints import stream
from mbuild.checkpoints.packings import gptq_awq
from mbuild_runtime import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor
from support.layouts import edit_json, edit_tensors, to_native
from support.miniature import Miniature
from support.quantizers import (
    FORMATS,
    WHOLE_GROUPS,
    named_scheme,
    save_compressed,
    save_in_format,
    weights_only_reference,
    with_weights,
)
from support.stored_weights import (
    FIXTURE_NAMES,
    FIXTURE_SIZES,
    FIXTURES,
    dequantized,
    digest,
    held_tensors,
    opened,
    quantization_config,
)

DOWN = "model.layers.0.mlp.down_proj"
HELD_AS = {
    "int4": "int4_g32_bf16",
    "int4-g16": "int4_g16_bf16",
    "int4-g128": "int4_g128_bf16",
    "int4-channel": "int4_channel_bf16",
    "int4-asym": "int4_g32_bf16_asym",
    "int4-a8": "int4_g32_bf16",
    "int8": "int8_g32_bf16",
    "int8-asym": "int8_g32_bf16_asym",
    "int8-a8": "int8_channel_bf16",
    "nvfp4": "nvfp4",
    "fp8-block": "fp8_g32_bf16",
    "fp8-block-128": "fp8_g128_bf16",
    "fp8": "fp8",
}


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """Every weight is then read in several pieces, as a real one is."""
    monkeypatch.setattr(stream, "_SLAB_ELEMENTS", 1)
    monkeypatch.setattr(gptq_awq._Transposed, "slabs_per_read", 2)


@pytest.fixture(scope="module")
def miniature():
    return Miniature("mistral-7b-v0.3", num_hidden_layers=1, vocab_size=96, **WHOLE_GROUPS)


@pytest.fixture(scope="module")
def saved(miniature, tmp_path_factory):
    return functools.cache(
        lambda name: save_in_format(miniature.model, tmp_path_factory.mktemp(name), name)
    )


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def float32_reference(folder, tmp_path):
    """compressed-tensors dequantizes in the type of the scales, so this copy widens them."""

    def widen(tensors):
        tensors.update({n: each.float() for n, each in tensors.items() if n.endswith("t_scale")})

    edit_tensors(copy := shutil.copytree(folder, tmp_path / "float32"), widen)
    return weights_only_reference(copy)


def assert_read_as_its_writer_reads_it(folder, tmp_path):
    ours, reference = dequantized(opened(folder)), float32_reference(folder, tmp_path)
    assert_same(ours, {name: reference.get_submodule(name).weight.data for name in ours})


def assert_native_rows_are_reordered(folder, params, tmp_path):
    """Read as native, the same tensors must give Q and K with each head's halves apart."""
    expected = dequantized(opened(folder))
    for name in filter(lambda name: name.endswith(("q_proj", "k_proj")), expected):
        pairs = expected[name].unflatten(0, (-1, params["head_dim"] // 2, 2))
        expected[name] = torch.cat([pairs[:, :, 0], pairs[:, :, 1]], 1).flatten(0, 1)
    native = to_native(folder, tmp_path / "native", params, reorder=False)
    assert_same(dequantized(opened(native)), expected)
    assert opened(native, weights=False).spec.layers == opened(native).spec.layers


@pytest.mark.parametrize("name", FORMATS)
def test_compressed_tensors(miniature, saved, name, tmp_path):
    folder = saved(name)
    spec = opened(folder).spec
    assert set(spec.layers[0].weight_formats.values()) == {HELD_AS[name]}
    assert opened(folder, weights=False).spec == spec
    if name != "nvfp4":  # it has a test of its own
        assert_read_as_its_writer_reads_it(folder, tmp_path)
    params = miniature.params | {"quantization_config": quantization_config(folder)}
    assert_native_rows_are_reordered(folder, params, tmp_path)


def test_compressed_tensors_nvfp4(saved):
    """compressed-tensors dequantizes this format only in BF16, so its codes are compared too."""
    folder = saved("nvfp4")
    stored, ours = load_file(folder / "model.safetensors"), dequantized(opened(folder))[DOWN]
    values = unpack_fp4_from_uint8(stored[f"{DOWN}.weight_packed"], *ours.shape, torch.float32)
    scales = stored[f"{DOWN}.weight_scale"].float().repeat_interleave(16, 1)
    assert_same(ours, values * scales * stored[f"{DOWN}.weight_global_scale"].reciprocal())
    theirs = weights_only_reference(folder).get_submodule(DOWN).weight.data
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=0)  # two roundings to BF16


@pytest.mark.parametrize("name", ["int4", "int4-asym", "int8", "nvfp4"])
def test_codes_and_scales_keep_their_bytes(saved, name):
    stored, held = load_file(saved(name) / "model.safetensors"), held_tensors(opened(saved(name)))
    for ours, theirs in {"weight": "weight_packed", "scale": "weight_scale"}.items():
        as_stored = stored[f"{DOWN}.{theirs}"].view(torch.uint8)
        assert_same(held[f"layers.0.down.{ours}"].view(torch.uint8), as_stored)


def test_odd_groups_and_blocks_and_one_scale_for_a_tensor(tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 192, "head_dim": 48, "vocab_size": 99}
    miniature = Miniature("mistral-7b-v0.3", num_hidden_layers=1, **sizes)
    schemes = [
        with_weights("W4A16_ASYM", "re:.*q_proj", "lm_head", group_size=48),
        with_weights("FP8_BLOCK", "re:.*k_proj", "re:.*o_proj", block_structure=[16, 64]),
        with_weights("W8A8", "re:.*v_proj", strategy="tensor"),
        with_weights("W4A16", "re:.*down_proj", group_size=96),
    ]
    folder = save_compressed(miniature.model, tmp_path / "hf", *schemes, ignore=[])
    assert opened(folder).spec.layers[0].qkv == "int4_g16_bf16_asym+fp8_g64_bf16+int8_channel_bf16"
    assert_read_as_its_writer_reads_it(folder, tmp_path)
    params = miniature.params | {"quantization_config": quantization_config(folder)}
    assert_native_rows_are_reordered(folder, params, tmp_path)


def test_the_other_spellings_of_block_fp8(miniature, saved, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name).float()

    edit_tensors(folder := shutil.copytree(saved("fp8-block"), tmp_path / "hf"), rename)
    block = FineGrainedFP8Config(weight_block_size=(32, 32)).to_dict()
    edit_json(folder / "config.json", quantization_config=block)
    assert opened(folder, weights=False).spec == opened(folder).spec
    assert_same(dequantized(opened(folder)), dequantized(opened(saved("fp8-block"))))

    block = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "qscheme_act": "BLOCK"}
    block |= {"block_size_out": 32, "block_size_in": 32}
    assert_native_rows_are_reordered(folder, miniature.params | {"quantization": block}, tmp_path)


@pytest.mark.parametrize(("name", "held"), [("int8-a8", "int8_channel_bf16"), ("int4", "bf16")])
def test_a_quantized_embedding(miniature, name, held, tmp_path, capsys):
    folder = save_compressed(miniature.model, tmp_path / "hf", named_scheme(name, "Embedding"))
    spec = opened(folder).spec
    assert spec.embedding_format == held
    assert ("dequantizing 1 weights" in capsys.readouterr().err) == (held == "bf16")
    assert opened(folder, weights=False).spec == spec
    theirs = float32_reference(folder, tmp_path).model.embed_tokens.weight.data
    theirs = theirs.bfloat16().float() if held == "bf16" else theirs
    assert_same(dequantized(opened(folder))["model.embed_tokens"], theirs)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_auto_round_and_modelopt(name, tmp_path):
    folder = FIXTURES / name
    theirs = json.loads((folder / "dequantized.json").read_text())
    ours = dequantized(checkpoint := opened(folder))
    rounded = torch.bfloat16 if name.startswith("modelopt") else torch.float32
    assert {module: digest(ours[module].to(rounded)) for module in theirs} == theirs
    assert opened(folder, weights=False).spec.layers == checkpoint.spec.layers
    params = Miniature("mistral-7b-v0.3", **FIXTURE_SIZES).params
    params["quantization_config"] = quantization_config(folder)
    assert_native_rows_are_reordered(folder, params, tmp_path)


def test_gptq_keeps_the_format_of_each_projection():
    spec, int4 = opened(FIXTURES / "gptq").spec, "int4_g32_f16"
    assert spec.layers[0].qkv == f"{int4}+{int4}+int8_g32_f16"
    assert (spec.layers[0].down, spec.layers[1].gate_up) == ("int4_channel_f16", f"{int4}+bf16")


def test_the_tensors_decide_where_a_config_is_wrong():
    """auto-round declares an 8-bit head here, and stores it unquantized."""
    assert opened(FIXTURES / "gptq", weights=False).spec.head_format == "int8_g32_f16"
    assert opened(FIXTURES / "gptq").spec.head_format == "bf16"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("gptq-asymmetric", "quantize_config.json"),
        ("awq", "quant_config.json"),
        ("auto-round-gptq-v2", "quantization_config.json"),
        ("modelopt-mixed", "hf_quant_config.json"),
    ],
)
def test_settings_that_are_only_in_a_separate_file(name, file, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    edit_json(folder / "config.json", quantization_config=None)
    next(folder.glob("*quant*_config.json")).rename(folder / file)
    assert_same(dequantized(opened(folder)), dequantized(opened(FIXTURES / name)))
    (folder / file).unlink()
    with pytest.raises(MbuildError, match=r"says how to read it|is U8, and must be"):
        opened(folder)


def test_gptq_zero_points_apply_though_the_config_says_symmetric(tmp_path):
    folder = shutil.copytree(original := FIXTURES / "gptq-asymmetric", tmp_path / "hf")
    edit_json(folder / "config.json", quantization_config=quantization_config(FIXTURES / "gptq"))
    assert_same(dequantized(opened(folder)), dequantized(opened(original)))


def test_act_order_is_refused_only_if_it_scatters_a_group(tmp_path):
    folder = shutil.copytree(FIXTURES / "gptq", tmp_path / "hf")
    block = quantization_config(folder) | {"desc_act": True}
    edit_json(folder / "config.json", quantization_config=block)
    assert opened(folder).spec == opened(FIXTURES / "gptq").spec

    name = "model.layers.1.mlp.down_proj.g_idx"
    edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].roll(1)}))
    with pytest.raises(MbuildError, match=rf"{name} .* scatters .*desc_act is true.* act-order"):
        opened(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "spoil", "message"),
    [
        ("int4", "weight_scale", lambda t: t[:, :2].clone(), r"shape \[128, 2\], where config"),
        ("int4", "weight_scale", lambda t: t / 0, "NaN or infinity"),
        ("int4", "weight_shape", lambda t: t + 1, r"is \[129, 257\]"),
        ("int4-asym", "weight_zero_point", None, "is missing"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "is not positive"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(saved, name, suffix, spoil, message, tmp_path):
    def edit(tensors):
        tensor = tensors.pop(f"{DOWN}.{suffix}")
        if spoil:
            tensors[f"{DOWN}.{suffix}"] = spoil(tensor)

    edit_tensors(folder := shutil.copytree(saved(name), tmp_path / "hf"), edit)
    with pytest.raises(MbuildError, match=f"layers.0.mlp.down_proj.{suffix} .*{message}"):
        held_tensors(opened(folder))


@pytest.mark.parametrize("name", ["awq", "gptq", "modelopt-nvfp4"])
def test_no_weight_is_read_whole(name, monkeypatch):
    checkpoint, shares = opened(FIXTURES / name), []

    def recorded(read):
        def recording(tensor, *arguments):
            data = read(tensor, *arguments)
            if tensor.name.endswith(("gate_proj.qweight", "gate_proj.weight")):
                shares.append(data.nbytes / tensor.nbytes)
            return data

        return recording

    for method in ("read", "read_columns"):
        monkeypatch.setattr(StoredTensor, method, recorded(getattr(StoredTensor, method)))
    held_tensors(checkpoint)
    assert max(shares) <= 1 / 4
    assert sum(shares) == len(checkpoint.spec.layers)


def test_quantize_says_what_it_does_to_a_quantized_checkpoint(saved, capsys):
    assert opened(saved("int4"), quantize="fp8").spec == opened(saved("int4")).spec
    said = "is already quantized (int4_g32_bf16), and --quantize fp8 changes nothing"
    assert said in capsys.readouterr().err

    checkpoint = opened(FIXTURES / "gptq", quantize="fp8")
    assert "--quantize fp8 changes 1 of its 10 weights" in capsys.readouterr().err
    assert checkpoint.spec.layers[1].gate_up == "int4_g32_f16+fp8"
    before, after = dequantized(opened(FIXTURES / "gptq")), dequantized(checkpoint)
    changed = "model.layers.1.mlp.up_proj"
    torch.testing.assert_close(after.pop(changed), before.pop(changed), rtol=2**-4, atol=1e-5)
    assert_same(after, before)
