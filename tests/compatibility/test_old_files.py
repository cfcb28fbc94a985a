"""Files that commit 8838739 wrote keep working. README.md says what each one is."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from mbuild.config.recipe import read_recipe
from mbuild_runtime import Engine, SamplingParams
from mbuild_runtime.format.manifest import Manifest
from support.cli import mbuild, refusal
from support.gpu_rig import skip_compiling
from support.servers import MBUILD, ask, free_ports, get, running

OLD = Path(__file__).parent / "8838739"
EXPECTED = json.loads((OLD / "expected.json").read_text())
PARAMS = SamplingParams(**EXPECTED["params"])
PROMPTS = [each["prompt_token_ids"] for each in EXPECTED["generate"]]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(OLD / "engine", tmp_path / "engine")


@pytest.fixture
def simulated_h100(monkeypatch):
    from support.simulated_driver import SimulatedDriver

    monkeypatch.setattr("mbuild.targets.gpu.compile_cubins", skip_compiling)
    return SimulatedDriver("NVIDIA H100", 90).install(monkeypatch.setattr)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def assert_same_output(folder, speculate="off"):
    with Engine(folder, device="cpu", executor="portable", speculate=speculate) as engine:
        results = [*engine.generate(PROMPTS, PARAMS), engine.chat(EXPECTED["messages"], PARAMS)]
    for result, old in zip(results, [*EXPECTED["generate"], EXPECTED["chat"]], strict=True):
        assert result.prompt_token_ids == old["prompt_token_ids"]
        assert (result.token_ids, result.text) == (old["token_ids"], old["text"])
        for ours, theirs in zip(result.logprobs, old["logprobs"], strict=True):
            # Another compiler or libm may round differently, which BF16 activations magnify.
            assert ours == pytest.approx({int(k): v for k, v in theirs.items()}, abs=0.01)
    return results


def assert_runs_on_the_gpu(folder, driver):
    options = {"max_num_seqs": 1, "max_batch_tokens": 16, "kv_cache_bytes": 2**18}
    with Engine(folder, device="cuda", speculate="off", **options) as engine:
        [result] = engine.generate(PROMPTS[0], SamplingParams(max_tokens=1, logprobs=20))
    assert driver.launched
    for token, logprob in EXPECTED["generate"][0]["logprobs"][0].items():
        # The GPU rounds activations to FP8, and the CPU does not.
        assert result.logprobs[0][int(token)] == pytest.approx(logprob, abs=0.3)


@pytest.mark.parametrize("speculate", ["off", "draft"])
def test_the_engine_gives_the_same_output_and_is_left_unchanged(folder, speculate, monkeypatch):
    # The draft then runs, although it saves no time in so small a model.
    monkeypatch.setattr("mbuild_runtime.speculation.choose._is_full_size", lambda *_: True)
    results = assert_same_output(folder, speculate)
    assert any(result.drafted_tokens for result in results) == (speculate == "draft")
    assert contents(folder) == contents(OLD / "engine")


def test_its_targets_are_rebuilt_from_the_folder_alone(folder):
    for targets in (folder / "targets", folder / "draft/targets"):
        shutil.rmtree(targets)
    mbuild("compile", folder)
    assert_same_output(folder, "draft")


def test_a_gpu_target_can_be_added(folder, simulated_h100):
    mbuild("compile", folder, "--target", "h100")
    for each in (folder, folder / "draft"):
        assert list(Manifest.read(each).targets) == ["cpu", "h100"]
    assert_runs_on_the_gpu(folder, simulated_h100)
    assert_same_output(folder)


def test_its_gpu_target_is_refused_with_a_command_that_works(folder, simulated_h100):
    shutil.copytree(OLD / "h100", folder, dirs_exist_ok=True)
    shown = mbuild("inspect", folder).stdout
    assert "h100 (stale" in shown
    assert "window 24" in shown
    assert_same_output(folder)

    message = refusal("run", folder, "Hello")
    assert "version 1" in message
    assert not simulated_h100.handles
    mbuild(*shlex.split(message.split("`")[1])[1:])
    for each in (folder, folder / "draft"):
        assert "h100 (cubins" in mbuild("inspect", each).stdout
    assert_runs_on_the_gpu(folder, simulated_h100)


def test_the_recipes_are_read_with_the_same_meaning():
    recipes = {path.stem: read_recipe(path) for path in (OLD / "recipes").glob("*.yaml")}
    assert len(recipes) == 11
    assert all(recipe.build.model and recipe.build.targets for recipe in recipes.values())

    large = recipes["devstral-2-123b"]
    assert (large.build.model, large.build.tp) == ("mistralai/Devstral-2-123B-Instruct-2512", 8)
    assert large.serve == {"served_model_name": "devstral-2", "max_batch_tokens": 4096}
    assert (list(large.bench.concurrency), large.bench.startup_timeout) == ([1, 4, 16, 64], 3600)
    assert large.bench.peers["vLLM"][:3] == ["vllm", "serve", "{model}"]
    drafted = recipes["small-3.1-fp8"]
    assert drafted.build.draft == "alamios/Mistral-Small-3.1-DRAFT-0.5B"
    assert list(drafted.build.targets) == ["a100", "l40s", "rtx5090", "h100", "h200", "b200"]
    assert drafted.serve["speculate"] == "draft"


def test_tritonserver_serves_the_repository(tmp_path):
    repository = shutil.copytree(OLD / "repository", tmp_path / "repository")
    shutil.copytree(OLD / "engine", repository / "mini/1/engine")
    ports = dict(zip(["http", "grpc", "metrics"], free_ports(3), strict=True))
    flags = [f"--{name}-port={port}" for name, port in ports.items()]
    with Engine(OLD / "engine", executor="portable") as engine:
        [expected] = engine.generate("Hello", SamplingParams(max_tokens=12, temperature=0))

    with running(*MBUILD, "tritonserver", repository, *flags) as server:
        server.url = f"http://127.0.0.1:{ports['http']}"
        server.wait_for(lambda: get(f"{server.url}/v2/health/ready"))

        def generate(text):
            body = {"text_input": text, "parameters": {"max_tokens": 12, "temperature": "0"}}
            return ask(server, "/v2/models/mini/generate", body | {"exclude_input_in_output": True})

        status, reply = generate("Hello")
        assert (status, reply.get("text_output")) == (200, expected.text), reply
        # config.pbtxt sets max_model_len to 200, where the model has 2,048 positions.
        status, reply = generate("a " * 300)
        assert status != 200
        assert "200" in reply["error"]
