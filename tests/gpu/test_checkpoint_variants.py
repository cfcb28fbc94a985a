"""KV scales and the other activations, in a GPU's kernels."""

import pytest
import torch

from mbuild_plugins.schemas import ACTIVATIONS, GLUS
from mbuild_runtime import Engine
from support.cli import compile_engine
from support.encoders import encoder_error
from support.gpu_models import PARAMS, SMALL
from support.layouts import edit_tensors, save_hugging_face
from support.miniature import Miniature
from support.parity import FP8_GAP, assert_agrees, load_reference, mean_gap, random_prompts
from support.tensors import noise


@pytest.mark.parametrize("op", [*ACTIVATIONS.values(), *GLUS.values()], ids=lambda op: op.name)
def test_each_activation(rig, op):
    x = (noise(4, 1030) * 3).bfloat16()
    expected = op.reference(x.float())
    [ours] = rig.op(op.name, {op.activations[0]: x}, {"out": ("F32", *expected.shape)})
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)


def test_an_fp8_cache_uses_the_checkpoints_scales(use_gpu, own_sku, tmp_path):
    pytest.importorskip("compressed_tensors")
    from support.kv_scales import drop_kv_scales, save_with_kv_scales
    from support.quantizers import scheme

    use_gpu(own_sku)
    _, folder = save_with_kv_scales("mistral-7b-v0.3", tmp_path / "hf", scheme("FP8"))
    reference = load_reference(folder)
    for module in reference.modules():
        module.quantization_enabled = False

    def generate(name, *flags):
        with Engine(compile_engine(folder, tmp_path / name, *flags), **SMALL) as engine:
            return engine.generate(random_prompts(14), PARAMS)

    assert_agrees(reference, generate("a", "--target", own_sku, "--kv-dtype", "fp8"), FP8_GAP)
    edit_tensors(folder, drop_kv_scales)
    assert mean_gap(reference, generate("b", "--prebuilt", tmp_path / "a")) > 2 * FP8_GAP


def test_a_tower_with_gelu(use_gpu, own_sku, tmp_path):
    use_gpu(own_sku)
    gelu, silu = (Miniature("pixtral-large", num_hidden_layers=1) for _ in range(2))
    for miniature, name in ((gelu, "gelu"), (silu, "silu")):
        miniature.config["vision_config"].update(hidden_act=name, image_size=112)
    checkpoint = save_hugging_face(gelu, tmp_path / "hf")
    engine = compile_engine(checkpoint, tmp_path / "engine", "--target", own_sku)
    assert encoder_error(engine, gelu.model) < 0.03 < encoder_error(engine, silu.model)
