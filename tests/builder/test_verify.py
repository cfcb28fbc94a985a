"""`mbuild verify` passes a correct engine, and names what is wrong with a damaged one."""

import pytest

from support.cli import compile_engine, mbuild, refusal
from support.layouts import edit_tensors, save_hugging_face, save_native
from support.miniature import Miniature


@pytest.mark.parametrize("family", ["devstral-small-2", "small-3.1-fp8", "draft"])
def test_a_right_engine_passes_both_references(family, tmp_path):
    miniature = Miniature(family, num_hidden_layers=2)
    checkpoint = save_hugging_face(miniature, tmp_path / "checkpoint")
    if family == "devstral-small-2":
        save_native(miniature, checkpoint)
    said = mbuild("verify", compile_engine(checkpoint, tmp_path / "e"), "--against", "transformers")
    assert "of ONNX Runtime" in said.stdout
    assert "of transformers" in said.stdout
    assert "%|" not in said.stderr  # compressed-tensors draws progress bars


def test_the_first_layer_that_differs_is_named(windowed_engine, checkpoint_copy):
    def spoil(tensors):
        for layer in (2, 3):
            tensors[f"model.layers.{layer}.self_attn.v_proj.weight"] *= 1.25

    edit_tensors(checkpoint_copy, spoil)
    message = refusal("verify", windowed_engine, "--checkpoint", checkpoint_copy)
    assert "layer 2 is the first to differ" in message


def test_one_flipped_bit_in_the_weights_is_found(engine_copy):
    weights = bytearray((engine_copy / "weights.safetensors").read_bytes())
    weights[-100] ^= 1
    (engine_copy / "weights.safetensors").write_bytes(weights)
    assert "weights.safetensors does not match its checksum" in refusal("verify", engine_copy)
