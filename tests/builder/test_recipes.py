"""Recipes, and attaching weights to a prebuilt engine."""

import re
from pathlib import Path

import pytest

from mbuild.cli.serve import serve_command
from mbuild.config.build import BuildConfig
from mbuild.config.recipe import read_recipe
from mbuild_runtime import Engine
from mbuild_runtime.format.engine_folder import EngineFolder
from support.cli import compile_engine, mbuild, refusal
from support.layouts import edit_json, edit_tensors
from support.miniature import CONFIGS
from support.parity import GREEDY, random_prompts
from support.servers import get, serving

RECIPES = Path(__file__).parents[2] / "recipes"
MINIMAL = "model: a/b\ntargets: [cpu]\n"


def test_every_config_has_a_recipe():
    recipes = [read_recipe(path) for path in RECIPES.glob("*.yaml")]
    models = {recipe.build.model.partition("/")[2] for recipe in recipes}
    assert models == {path.name for path in CONFIGS.iterdir() if path.is_dir()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "quantization: fp8", "quantization is not a key: did you mean quantize?"),
        (
            MINIMAL + "serve: {max_batch_token: 1}",
            "serve.max_batch_token is not a key: did you mean",
        ),
        (MINIMAL + "bench: {zzz: 1}", "bench.zzz is not a key. The choices are concurrency,"),
        (MINIMAL + "tp: eight", "tp must be an integer"),
        (MINIMAL + "model: c/d", 'duplicate key "model"'),
        (MINIMAL + "serve: {kv_cache_bytes: lots}", "serve.kv_cache_bytes: 'lots' is not a size"),
        (MINIMAL + "bench: {peers: {other: run}}", "with {port} in it"),
        (
            MINIMAL + "draft: !!python/object/apply:os.getcwd []",
            "could not determine a constructor",
        ),
        ("model: a/b\ntargets: [h2000]", "did you mean h200?"),
        (MINIMAL + "serve: {max_num_seqs: 0}", "serve.max_num_seqs must be an integer from 1"),
        (MINIMAL + "serve: {speculate: ngrm}", "serve.speculate cannot be 'ngrm': did you mean"),
        (MINIMAL + "serve: {host: ' '}", "serve.host is empty"),
        (MINIMAL + "serve: 3", "serve must be an object"),
        (MINIMAL + "bench: {concurrency: [1, 0]}", "bench.concurrency must be a list in which"),
        (MINIMAL + "text_only: yes", "text_only must be true or false"),
        ("model: a/b\ntargets: []", "targets is empty"),
        ("model: a/b", "targets is missing"),
        ("model: [", "line 1"),
        ("", "must be an object"),
    ],
)
def test_a_bad_recipe_is_rejected_with_the_cause(text, message, tmp_path):
    (path := tmp_path / "bad.yaml").write_text(text)
    assert message in refusal("compile", path, "-o", tmp_path / "engine")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_with_a_byte_order_mark_and_crlf_is_read(encoding, tmp_path):
    text = "# é\r\nmodel: a/b\r\ntargets: H100\r\ndraft:\r\nserve:\r\n  speculate: off\r\n"
    (path := tmp_path / "saved.yml").write_bytes(text.encode(encoding))
    recipe = read_recipe(path)
    assert (recipe.build.targets, recipe.build.draft, recipe.serve) == (
        ("h100",),
        None,
        {"speculate": "off"},
    )


def test_shorthand_is_expanded(tmp_path):
    serve = "serve: {kv_cache_bytes: 2KiB, speculate: NGRAM, allow_image_host: a, port: null}\n"
    bench = "bench: {concurrency: 2, peers: {1: [run, '{port}', 5], b: \"run 'x y' {port}\"}}"
    (path := tmp_path / "r.yaml").write_text(MINIMAL + serve + bench)
    recipe = read_recipe(path)
    assert recipe.serve == {
        "kv_cache_bytes": 2048,
        "speculate": "ngram",
        "allow_image_host": ("a",),
    }
    assert recipe.bench.concurrency == (2,)
    assert recipe.bench.peers == {"1": ["run", "{port}", "5"], "b": ["run", "x y", "{port}"]}


def test_every_option_of_serve_but_its_key_can_be_in_a_recipe(tmp_path):
    (path := tmp_path / "r.yaml").write_text(MINIMAL + "serve: {zzz: 1}")
    listed = re.search("The choices are (.*)", refusal("serve", path))[1].split(", ")
    not_in_serve_block = {"api_key", *BuildConfig.__dataclass_fields__}
    assert set(listed) == {option.name for option in serve_command.params} - not_in_serve_block


def test_a_recipe_compiles_and_serves_and_flags_override_it(checkpoint_copy, tmp_path, monkeypatch):
    text = "model: checkpoint\ntargets: cpu\nkv_dtype: fp8\nserve:\n  served_model_name: named\n"
    (path := tmp_path / "mine.yaml").write_text(text + "  max_model_len: 99\n")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    mbuild("compile", path, "--kv-dtype", "bf16")
    assert "has kv_dtype bf16, where the recipe has fp8" in refusal("serve", path)
    mbuild("compile", path)
    assert EngineFolder(Path("engines/mine")).spec.kv_dtype == "fp8"
    with serving(path, "--max-model-len", 77) as server:
        assert re.search('"named".*"max_model_len": 77', get(f"{server.url}/v1/models"))


@pytest.fixture(scope="module")
def flags(windowed_checkpoint):
    return ["--quantize", "fp8", "--draft", windowed_checkpoint]


@pytest.fixture(scope="module")
def prebuilt(windowed_checkpoint, flags, tmp_path_factory):
    return compile_engine(
        windowed_checkpoint, tmp_path_factory.mktemp("pre"), "--no-weights", *flags
    )


def test_a_fine_tune_on_a_prebuilt_engine_equals_one_compiled_whole(
    prebuilt, flags, checkpoint_copy, tmp_path
):
    edit_tensors(checkpoint_copy, lambda tensors: tensors["model.norm.weight"].mul_(1.5))
    edit_json(checkpoint_copy / "config.json", eos_token_id=5)
    stderr = mbuild("compile", checkpoint_copy, "-o", tmp_path / "a", "--prebuilt", prebuilt).stderr
    assert not re.search("tracing|building", stderr)
    compile_engine(checkpoint_copy, tmp_path / "b", *flags)
    with Engine(tmp_path / "a") as attached, Engine(tmp_path / "b") as whole:
        prompts = random_prompts(60)
        assert attached.generate(prompts, GREEDY) == whole.generate(prompts, GREEDY)
    assert EngineFolder(tmp_path / "a").manifest == EngineFolder(tmp_path / "b").manifest


def test_a_mismatch_with_the_prebuilt_engine_is_named(prebuilt, checkpoint_copy, tmp_path):
    command = ["compile", checkpoint_copy, "-o", tmp_path / "engine", "--prebuilt", prebuilt]
    assert "--tp is 2, but" in refusal(*command, "--tp", 2)
    assert "built for cpu, not for h100" in refusal(*command, "--target", "h100")
    edit_json(checkpoint_copy / "config.json", sliding_window=9)
    assert "layers[1].window is 9 in the checkpoint, and 24 in the engine" in refusal(*command)
    assert not (tmp_path / "engine").exists()
