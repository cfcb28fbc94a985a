"""A bad checkpoint gets one message that names the cause, and nothing changes."""

import pytest
import torch

from support.cli import refusal
from support.layouts import edit_json, edit_tensors, save_hugging_face

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
UP = "model.layers.2.mlp.up_proj.weight"


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def text(name, content):
    return lambda folder: (folder / name).write_text(content)


def cut_off(size):
    def cut(folder):
        path = folder / "model.safetensors"
        path.write_bytes(path.read_bytes()[:size])

    return cut


PROBLEMS = {
    "Mamba2ForCausalLM": config(model_type="mamba2", architectures=["Mamba2ForCausalLM"]),
    "mlp_bias is true": config(mlp_bias=True),
    "model.safetensors is cut off: it has": cut_off(-1),
    "model.safetensors is cut off inside its header": cut_off(100),
    "model.safetensors is a Git LFS pointer": text("model.safetensors", POINTER),
    "tokenizer.json is a Git LFS pointer": text("tokenizer.json", POINTER),
    "tekken.json is not a usable tokenizer": text("tekken.json", "{}"),
    "config.json is not valid JSON": text("config.json", '{"model_type": '),
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "is not a checkpoint": lambda folder: (folder / "config.json").unlink(),
    "layers.2.mlp.up_proj.weight is missing": tensors(lambda t: t.pop(UP)),
    "lm_head.weight is missing": tensors(lambda t: t.pop("lm_head.weight")),
    "no place: model.extra.weight": tensors(lambda t: t.update({"model.extra.weight": t[UP] + 0})),
    "has the shape [167, 80]": tensors(lambda t: t.update({UP: t[UP][1:]})),
    "is I8": tensors(lambda t: t.update({UP: t[UP].to(torch.int8)})),
    "up_proj.weight_scale or": tensors(lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn)})),
    "holds NaN or infinity": tensors(lambda t: t[UP][5].fill_(torch.nan)),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("message", PROBLEMS)
def test_a_problem_is_named_and_the_old_engine_stays(
    message, checkpoint_copy, engine_copy, tmp_path
):
    PROBLEMS[message](checkpoint_copy)
    before = contents(tmp_path)
    assert message in refusal("compile", checkpoint_copy, "-o", engine_copy)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(windowed, tmp_path, indexed):
    folder = save_hugging_face(windowed, tmp_path / "hf", shard_size="200KB")
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    if not indexed:
        (folder / "model.safetensors.index.json").unlink()
    assert f"{shard.name} is missing" in refusal("compile", folder, "-o", tmp_path / "engine")
    assert not (tmp_path / "engine").exists()


def test_a_folder_that_is_not_there(tmp_path):
    assert "there is no folder" in refusal("compile", tmp_path / "typo", "-o", tmp_path / "engine")
