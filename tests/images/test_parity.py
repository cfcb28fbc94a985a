"""From an image's file to log-probabilities, against mistral-common and transformers."""

import copy
import shutil
from dataclasses import replace

import pytest
import torch
from transformers.integrations.mistral import convert_tekken_tokenizer

from mbuild_runtime import Engine, InputError
from support.cli import compile_engine, mbuild, refusal
from support.images import IMAGE_GAP, IMG, asking, picture
from support.layouts import edit_json, edit_tensors
from support.parity import GREEDY

# transformers would take a generated [IMG] for a cell of an image.
PARAMS = replace(GREEDY, logit_bias={IMG: -100})
CHATS = [
    asking("What is this?", picture(70, 30)),
    asking(picture(1, 1), "and", picture(97, 61, 1), picture(29, 113, 2), "?"),
    asking(picture(2000, 3), picture(2, 900, 1), "Lines"),
    asking(picture(1000, 403), "Shrunk, with a side that rounds up"),
    asking(picture(421, 421), "The largest"),
]


def answers(folder, **options):
    with Engine(folder, **options) as engine:
        return [engine.chat(chat, PARAMS) for chat in CHATS]


def gelu_in_the_tower(model):
    for layer in model.model.vision_tower.transformer.layers:
        layer.feed_forward.act_fn = torch.nn.GELU()


def rows_and_columns_swapped(model):
    [rotary] = (m for m in model.model.vision_tower.modules() if hasattr(m, "inv_freq"))
    rotary.register_forward_pre_hook(lambda _, inputs: (inputs[0], inputs[1].flip(-1)))


def merged_patch_by_patch(model):
    weight = model.model.multi_modal_projector.patch_merger.merging_layer.weight
    weight.data = weight.data.view(len(weight), 4, -1).transpose(1, 2).flatten(1)


def no_projector_bias(model):
    model.model.multi_modal_projector.linear_1.bias.data.zero_()


CONTROLS = {
    "small-3.1": [gelu_in_the_tower, rows_and_columns_swapped, merged_patch_by_patch],
    "pixtral": [gelu_in_the_tower, rows_and_columns_swapped, no_projector_bias],
}


@pytest.mark.parametrize("family", CONTROLS)
def test_a_miniature_agrees_with_transformers_in_both_layouts(vision_model, family):
    subject = vision_model(family)
    results = answers(subject.engine, max_batch_tokens=7)
    subject.assert_agrees(CHATS, results)
    for spoil in CONTROLS[family]:
        spoil(wrong := copy.deepcopy(subject.miniature.model))
        assert subject.gap(wrong, CHATS, results) > IMAGE_GAP, spoil.__name__
    assert answers(subject.native_engine) == results


def test_each_kernel_version_agrees(small, kernels):
    small.assert_agrees(CHATS, answers(small.engine, executor=kernels))


def test_a_70_by_30_image_is_two_rows_of_three(engine):
    tokens = engine.chat(CHATS[0], PARAMS).prompt_token_ids
    assert [token for token in tokens if 10 <= token <= 13] == [10, 10, 10, 12, 10, 10, 10, 13]


@pytest.fixture
def checkpoint(small, tmp_path):
    return shutil.copytree(small.checkpoint, tmp_path / "checkpoint")


def test_tokenizer_json_alone_takes_images(engine, checkpoint, tmp_path):
    converted = convert_tekken_tokenizer(str(checkpoint / "tekken.json")).backend_tokenizer
    converted.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "tekken.json").unlink()
    with Engine(compile_engine(checkpoint, tmp_path / "engine")) as other:
        assert other.chat(CHATS[1], PARAMS) == engine.chat(CHATS[1], PARAMS)


@pytest.mark.parametrize("family", CONTROLS)
def test_verify_covers_the_encoder(vision_model, family):
    said = mbuild("verify", vision_model(family).engine, "--against", "transformers").stdout
    assert "encoder: all agree" in said
    assert "of transformers" in said


def test_verify_names_the_encoder_layer_that_differs(small, checkpoint):
    name = "vision_tower.transformer.layers.1.attention.v_proj.weight"
    edit_tensors(checkpoint, lambda tensors: tensors[name].mul_(1.5))
    message = refusal("verify", small.engine, "--checkpoint", checkpoint)
    assert "encoder layer 1 is the first to differ" in message


def test_text_only_leaves_out_even_an_encoder_that_is_refused(small, engine, checkpoint, tmp_path):
    edit_tensors(checkpoint, lambda tensors: tensors.pop("vision_tower.ln_pre.weight"))
    assert "ln_pre.weight is missing" in refusal("compile", checkpoint, "-o", tmp_path / "e")
    edit_json(checkpoint / "config.json", vision_config={"hidden_act": "relu2"})
    message = refusal("compile", checkpoint, "-o", tmp_path / "e")
    assert 'vision_config.hidden_act is "relu2"' in message
    assert "--text-only" in message

    folder = compile_engine(checkpoint, tmp_path / "e", "--text-only")
    assert "encoder" in mbuild("inspect", small.engine).stdout
    assert not list(folder.rglob("encoder*"))
    mbuild("verify", folder, "--tokens", 8)
    with Engine(folder) as text_only:
        assert text_only.chat(asking("Hello"), PARAMS) == engine.chat(asking("Hello"), PARAMS)
        with pytest.raises(InputError, match=r"messages\[0\].content\[1\] is an image, and this"):
            text_only.chat(CHATS[0], PARAMS)
