"""A checkpoint's sampling defaults, `--revision` and `--chat-template`."""

import json
import shlex
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import transformers

from mbuild.checkpoints.generation_config import read_sampling_defaults
from mbuild.checkpoints.locate import locate
from mbuild.config.recipe import read_recipe
from mbuild_runtime import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from support.cli import mbuild, refusal
from support.real_models import COMMITS, SMOLLM_135M

SAMPLING = {"temperature": 0.15, "top_p": 0.9, "top_k": 7, "min_p": 0.05, "repetition_penalty": 1.1}


def test_sampling_defaults_are_recorded_and_shown(checkpoint_copy, tmp_path):
    generation = transformers.GenerationConfig(do_sample=True, max_new_tokens=3, **SAMPLING)
    generation.save_pretrained(checkpoint_copy)
    said = mbuild("compile", checkpoint_copy, "-o", tmp_path / "engine").stderr
    assert EngineFolder(tmp_path / "engine").manifest.sampling_defaults == SAMPLING
    assert "generation_config.json: not using max_new_tokens\n" in said
    shown = [mbuild("inspect", path).stdout for path in (checkpoint_copy, tmp_path / "engine")]
    for text in (said, *shown):
        assert "temperature 0.15, top_p 0.9, top_k 7, min_p 0.05, repetition_penalty 1.1" in text

    mbuild("compile", tmp_path / "engine")
    assert EngineFolder(tmp_path / "engine").manifest.sampling_defaults == SAMPLING


@pytest.mark.parametrize(
    ("content", "defaults", "said"),
    [
        ({"temperature": None, "top_k": 50.0, "pad_token_id": 11}, {"top_k": 50}, ""),
        ({"temperature": 0, "do_sample": False}, {"temperature": 0}, ""),
        ({"temperature": 0.7, "do_sample": False}, {"temperature": 0.7}, "not using do_sample"),
        ({"top_p": 0, "min_p": 0.1}, {"min_p": 0.1}, "top_p must be above 0"),
        ({"temperature": "hot"}, {}, "not using temperature, since temperature must be"),
        ({"top_k": True}, {}, "not using top_k"),
        ({"num_beams": 4, "max_length": 20}, {}, "not using num_beams, max_length"),
    ],
)
def test_an_unused_generation_setting_is_noted(content, defaults, said, tmp_path, capsys):
    (tmp_path / "generation_config.json").write_text(json.dumps(content))
    assert read_sampling_defaults(tmp_path) == defaults
    notes = capsys.readouterr().err
    assert said in notes if said else not notes


def test_a_revision_is_read_and_recorded(tmp_path, monkeypatch):
    def with_main_held(model, revision, download=huggingface_hub.snapshot_download, **options):
        return download(
            model, revision=COMMITS[model] if revision in (None, "main") else revision, **options
        )

    monkeypatch.setattr(huggingface_hub, "snapshot_download", with_main_held)
    monkeypatch.chdir(tmp_path)
    recipe = tmp_path / "pinned.yaml"
    recipe.write_text(f"model: {SMOLLM_135M}\ntargets: cpu\nrevision: main\n")
    mbuild("compile", recipe, "--no-weights", "--draft", SMOLLM_135M)
    engine = EngineFolder(tmp_path / "engines/pinned")
    source = engine.manifest.source
    assert (source.requested_revision, len(source.revision)) == ("main", 40)
    assert engine.draft().manifest.source.requested_revision is None
    assert f"--revision {source.revision}" in engine.compile_command()
    assert f"at {source.revision}" in mbuild("inspect", engine.path).stdout

    recipe.write_text(f"model: {SMOLLM_135M}\ntargets: cpu\nrevision: no-such-branch\n")
    assert "has revision main, where the recipe has no-such-branch" in refusal("serve", recipe)
    assert "did not supply its revision no-such-branch" in refusal("compile", recipe)


def test_what_is_downloaded_from_the_hub(checkpoint_copy, tmp_path, monkeypatch):
    """Mistral's repositories are gated, so a folder stands in for one."""
    small = ["tokenizer.model", "tokenizer.model.v7m1", "chat_template.jinja", "chat_template.json"]
    for name in (*small, "params.json", "pytorch_model.bin"):
        (checkpoint_copy / name).write_text("{}")
    (snapshot := tmp_path / "commit").mkdir()

    def download(model, revision, allow_patterns):
        for path in checkpoint_copy.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    def names(*_, **__):
        return {path.name for path in checkpoint_copy.iterdir()}

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", names)
    # The params.json is unusable, which matters only once it has weights of its own.
    assert locate("owner/model", weights=True).layout.name == "Hugging Face"
    assert {path.name for path in snapshot.iterdir()} == names() - {"pytorch_model.bin"}
    (checkpoint_copy / "consolidated.safetensors").write_text("")
    with pytest.raises(MbuildError, match="dim is missing"):
        locate("owner/model", weights=True)
    assert not (snapshot / "consolidated.safetensors").exists()


def test_a_folder_has_no_revision(windowed_checkpoint, tmp_path):
    message = refusal("compile", windowed_checkpoint, "-o", tmp_path / "e", "--revision", "main")
    assert "only a model on the hub has a revision" in message


def test_a_recipes_chat_template_lies_beside_it(windowed_checkpoint, tmp_path, monkeypatch):
    (tmp_path / "recipes").mkdir()
    monkeypatch.chdir(tmp_path)
    recipe, template = tmp_path / "recipes/r.yaml", tmp_path / "recipes/my chat.jinja"
    recipe.write_text(f"model: {windowed_checkpoint}\ntargets: cpu\nchat_template: my chat.jinja")
    assert read_recipe(recipe).build.chat_template == template
    assert f"the chat template {template} is not a file" in refusal("compile", recipe)

    template.write_text("{{ messages[0].content }}")
    assert "the chat template is left out" in mbuild("compile", recipe, "--no-weights").stderr
    command = EngineFolder(tmp_path / "engines/r").compile_command()
    assert shlex.join(["--chat-template", str(template)]) in command
    template.write_text("{{ messages[-1].content }}")
    assert "has another chat_template than the recipe" in refusal("serve", recipe)
