"""A compiled GPU engine's encoder."""

from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from mbuild.verify.engine_run import to_the_end
from mbuild_runtime import Engine
from mbuild_runtime.executors.choose import open_executor, skus_for
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.images.patches import cut_into_patches, pack
from support.cli import compile_engine, mbuild
from support.layouts import save_hugging_face
from support.miniature import Miniature
from support.parity import GREEDY
from support.tensors import noise


@pytest.fixture(scope="module", params=["small-3.1", "pixtral"])
def built(request, real_gpu, tmp_path_factory):
    target = skus_for(real_gpu)[0] if request.config.getoption("--gpu") else "l40s"
    miniature, work = Miniature(request.param, num_hidden_layers=1), tmp_path_factory.mktemp("gpu")
    miniature.config["vision_config"]["image_size"] = 112
    checkpoint = save_hugging_face(miniature, work / "checkpoint")
    return miniature, compile_engine(checkpoint, work / "engine", "--target", target), target


@pytest.mark.parametrize("executor", ["direct", "tensorrt"])
def test_packed_images_agree_with_transformers(built, use_gpu, monkeypatch, executor):
    miniature, folder, target = built
    driver = use_gpu(target)
    engine = EngineFolder(folder)
    if executor == "tensorrt" and not engine.manifest.targets[target]["plan"]:
        pytest.skip(f"no TensorRT here builds for {target}")
    if executor == "tensorrt" and driver:
        from support.tensorrt import simulate_plans

        simulate_plans(monkeypatch, driver, folder, target)
    vision = engine.spec.vision
    cell = vision.patch_size * vision.merge_size
    images = [
        noise(3, rows * cell, columns * cell, seed=rows)
        for rows, columns in ((2, 3), (1, 2), (3, 1))
    ]
    patches = pack([cut_into_patches(image.numpy(), vision) for image in images])
    limits = Limits(context=16, sequences=1, max_batch_tokens=16, kv_cache_bytes=None)
    with closing(open_executor(engine, limits, executor=executor)) as opened:
        ours = to_the_end(opened.encoder.encode(patches))

    def error(transform):
        features = miniature.model.model.get_image_features
        with torch.inference_mode():
            theirs = [
                features(image[None], image_sizes=torch.tensor([image.shape[1:]])).pooler_output[0]
                for image in map(transform, images)
            ]
        return np.linalg.norm(ours - torch.cat(theirs).numpy()) / np.linalg.norm(ours)

    assert error(lambda image: image) < 0.03 < error(lambda image: image.flip(0))


def test_verify_follows_an_image_into_the_decoder(built, use_gpu):
    _, folder, target = built
    use_gpu(target)
    said = mbuild("verify", folder, "--tokens", 6, "--against", "transformers").stdout
    assert "encoder: all agree" in said


@pytest.mark.skipif(not find_spec("mistral_common"), reason="mistral-common is not installed")
def test_a_chat_with_an_image_while_running_ahead(request, use_gpu, own_sku):
    from support.images import IMG, asking, picture

    subject = request.getfixturevalue("vision_model")("small-3.1")
    folder = compile_engine(subject.checkpoint, subject.folder / "gpu", "--target", own_sku)
    use_gpu(own_sku)
    chat, params = (
        asking(picture(70, 30), "?"),
        replace(GREEDY, max_tokens=3, logit_bias={IMG: -99}),
    )
    with Engine(folder, max_batch_tokens=7, max_num_seqs=1, kv_cache_bytes=2**16) as engine:
        result = engine.chat(chat, params)
    subject.assert_agrees([chat], [result])
