"""The older families and the other activations, against transformers."""

import json

import pytest

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.locate import locate
from mbuild_runtime import Engine
from support.cli import compile_engine, mbuild
from support.encoders import encoder_error
from support.layouts import edit_json, save_hugging_face, save_native
from support.miniature import WINDOW, Miniature
from support.parity import BF16_GAP, GREEDY, assert_agrees, load_reference, mean_gap, random_prompts
from support.quantizers import save_compressed, scheme

PROMPTS = random_prompts(5 * WINDOW + 1, 30)
OTHER_THETA = {"rope_theta": 100.0}
CONTROLS = {
    "mistral-7b-v0.1": [{"rope_theta": 1e6}, {"sliding_window": None}],
    "mistral-7b-v0.2": [{"rope_theta": 1e4}, {"sliding_window": WINDOW}],
    "mistral-7b-v0.3": [OTHER_THETA],
    "codestral": [OTHER_THETA],
    "large-2": [OTHER_THETA],
    "pixtral-large": [OTHER_THETA],
}


def generate(engine):
    with Engine(engine) as opened:
        return opened.generate(PROMPTS, GREEDY)


@pytest.mark.parametrize("family", CONTROLS)
def test_a_family_agrees_with_transformers_in_both_layouts(family, tmp_path):
    miniature = Miniature(family, num_hidden_layers=2)
    if family == "pixtral-large":  # its tower's heads are of 88, which is no multiple of 16
        miniature.config["vision_config"].update(hidden_size=176, head_dim=88)
        miniature.params["vision_encoder"].update(hidden_size=176)
    hugging_face = save_hugging_face(miniature, tmp_path / "hf")
    engine = compile_engine(hugging_face, tmp_path / "engine")
    results = generate(engine)
    assert_agrees(load_reference(hugging_face), results, BF16_GAP)
    for control in CONTROLS[family]:
        assert mean_gap(miniature.altered(**control), results) > BF16_GAP, control
    if family == "pixtral-large":
        assert encoder_error(engine, miniature.model) < 0.02

    # --prebuilt refuses a checkpoint whose model differs in any way.
    native = save_native(miniature, tmp_path / "native")
    compile_engine(native, tmp_path / "again", "--prebuilt", engine)
    weights = [(f / "weights.safetensors").read_bytes() for f in (engine, tmp_path / "again")]
    assert weights[0] == weights[1]


def test_the_fp8_small_3_1_with_gelu_in_its_tower(tmp_path):
    miniature = Miniature("small-3.1", num_hidden_layers=2)
    miniature.config["vision_config"]["hidden_act"] = "gelu"
    folder = save_compressed(miniature.model, tmp_path / "hf", scheme("FP8_DYNAMIC"))
    (folder / "params.json").write_text(json.dumps(miniature.params))  # with no weights of its own
    said = mbuild("compile", folder, "-o", tmp_path / "engine").stderr
    assert "Mistral trained its own towers with SiLU" in said
    assert encoder_error(tmp_path / "engine", miniature.model) < 0.02
    assert (
        encoder_error(tmp_path / "engine", Miniature("small-3.1", **miniature.sizes).model) > 0.04
    )
    assert (
        "of transformers"
        in mbuild("verify", tmp_path / "engine", "--against", "transformers").stdout
    )

    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    del vision["hidden_act"]
    edit_json(folder / "config.json", vision_config=vision)
    assert Checkpoint(locate(str(folder), weights=True)).spec.vision.activation == "gelu"


def test_other_activations_and_a_quantized_tower(tmp_path):
    miniature = Miniature("pixtral", num_hidden_layers=2, hidden_act="gelu_new")
    miniature.config["vision_config"]["hidden_act"] = "gelu_pytorch_tanh"
    miniature.config["projector_hidden_act"] = "silu"
    weight_only = scheme("FP8_DYNAMIC", input_activations=None)
    folder = save_compressed(miniature.model, tmp_path / "hf", weight_only, ignore=["lm_head"])
    engine, reference = compile_engine(folder, tmp_path / "engine"), load_reference(folder)
    results = generate(engine)
    assert_agrees(reference, results, BF16_GAP)
    assert encoder_error(engine, reference) < 0.02

    for layer in reference.model.language_model.layers:
        layer.mlp.act_fn = reference.model.multi_modal_projector.act
    assert mean_gap(reference, results) > 0.03
    reference.model.multi_modal_projector.act = miniature.model.model.language_model.layers[
        0
    ].mlp.act_fn
    assert encoder_error(engine, reference) > 0.04
