"""Installed outside the checkout, the full wheel compiles, and the runtime's wheel serves."""

import json
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import PathDistribution, distribution
from pathlib import Path

import pytest

from mbuild_runtime import Engine, SamplingParams
from support.cli import compile_engine, mbuild
from support.environments import linked_environment, with_dependencies
from support.images import asking, picture
from support.layouts import save_native
from support.miniature import Miniature
from support.prompts import write_sentencepiece
from support.servers import ask, serving
from support.tools import QUESTION, WEATHER, assert_valid

PIP = [sys.executable, "-m", "pip"]
ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that changes are tested before they are committed."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        run("git", *command, cwd=folder)
    return folder


def failure(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    return result.stderr


def install(environment, wheel):
    flags = ["--no-deps", "--no-compile", "--no-index"]
    run(*PIP, "--python", environment, "install", *flags, wheel, cwd=environment.parent)
    return environment / "bin/mbuild"


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """The two steps of `make wheels`, but from a git URL. Returns the full wheel first."""
    folder = tmp_path_factory.mktemp("wheels")
    # Optimizing the kernels is most of a build's time, and changes no result.
    unoptimized = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0 -DMBUILD_QUICK_BUILD"
    run(*PIP, "wheel", "--no-deps", unoptimized, f"git+{repository.as_uri()}", cwd=folder)
    run(sys.executable, repository / ".ci/runtime_wheel.py", *folder.glob("*.whl"), cwd=folder)
    return sorted(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def runtime_dependencies(wheels):
    archive = zipfile.Path(wheels[1])
    [metadata] = [path for path in archive.iterdir() if path.name.endswith(".dist-info")]
    return with_dependencies(PathDistribution(metadata).requires)


@pytest.fixture(scope="module")
def runtime(wheels, runtime_dependencies, tmp_path_factory):
    """The command of an environment that has the runtime's wheel and only what that declares."""
    linked_environment(environment := tmp_path_factory.mktemp("runtime"), runtime_dependencies)
    return install(environment, wheels[1])


def test_the_full_wheel_compiles_and_notices_the_other(
    wheels, windowed_checkpoint, windowed_engine, tmp_path
):
    venv.create(tmp_path / "env")
    command = install(tmp_path / "env", wheels[0])
    # Dependencies are borrowed. The .pth files among them, with the editable install, are not read.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(distribution("torch").locate_file("")))

    script = "import mbuild, mbuild_runtime._core as core; print(mbuild.__file__, core.__file__)"
    files = run(tmp_path / "env/bin/python", "-c", script, cwd=tmp_path).split()
    assert all(Path(file).is_relative_to(packages) for file in files)
    run(command, "compile", windowed_checkpoint, "-o", "engine", cwd=tmp_path)
    flags = ["5 6", "--max-tokens", "8"]
    expected = mbuild("run", windowed_engine, *flags).stdout
    assert run(command, "run", "engine", *flags, cwd=tmp_path) == expected

    install(tmp_path / "env", wheels[1])
    said = failure(command, "run", "gone", "5", cwd=tmp_path)
    assert "are both installed" in said
    assert "different builds" not in said
    [record] = packages.glob("mbuild_runtime-*/RECORD")  # as if it came from another commit
    record.write_text(record.read_text().replace("errors.py,sha256=", "errors.py,sha256=x"))
    assert "different builds" in failure(command, "compile", "engine", cwd=tmp_path)


def test_the_runtime_takes_under_500_mb(wheels, runtime_dependencies):
    assert not {"torch", "onnx", "onnxruntime", "triton"} & {p.name for p in runtime_dependencies}
    files = [file for package in runtime_dependencies for file in package.files]
    own = zipfile.ZipFile(wheels[1]).infolist()
    assert sum(file.size or 0 for file in files) + sum(file.file_size for file in own) < 500e6


@pytest.mark.clients
def test_pip_installs_the_runtime_in_under_500_mb(wheels, vision_model, smollm, tmp_path):
    """pip takes the newest versions that the wheel allows, which no other test runs."""
    venv.create(tmp_path / "env", with_pip=True)
    run(tmp_path / "env/bin/pip", "install", wheels[1], cwd=tmp_path)
    assert int(run("du", "-s", "--block-size=1", "env", cwd=tmp_path).split()[0]) < 500e6
    picture(400, 300).save(image := tmp_path / "image.png")
    for engine, *more in [(vision_model("small-3.1").engine, "--image", image), (smollm,)]:
        flags = ["run", engine, "What?", "--max-tokens", "8", *more]
        assert run(tmp_path / "env/bin/mbuild", *flags, cwd=tmp_path) == mbuild(*flags).stdout


def test_the_runtime_serves_images_and_tools_as_the_full_install_does(runtime, vision_model):
    engine = vision_model("small-3.1").engine
    about_an_image = {"messages": asking("What?", picture(40, 30)), "max_tokens": 4}
    for_a_call = {"messages": QUESTION, "tools": [WEATHER], "tool_choice": "required"}
    for_a_call |= {"parallel_tool_calls": False}
    with serving(engine, command=[runtime]) as server:
        replies = [
            ask(server, "/v1/chat/completions", body | {"temperature": 0, "return_token_ids": True})
            for body in (about_an_image, for_a_call)
        ]
    assert [status for status, _ in replies] == [200, 200], replies
    described, called = (reply["choices"][0] for _, reply in replies)
    with Engine(engine) as reference:
        expected = reference.chat(
            about_an_image["messages"], SamplingParams(max_tokens=4, temperature=0)
        )
    assert described["token_ids"] == expected.token_ids
    assert_valid(**called["message"]["tool_calls"][0]["function"])


def test_the_runtime_runs_sentencepiece_and_writes_a_triton_model(runtime, tmp_path):
    miniature = Miniature("mistral-7b-v0.3", vocab_size=32768, num_hidden_layers=1)
    write_sentencepiece(save_native(miniature, tmp_path / "checkpoint"), "v3")
    engine = compile_engine(tmp_path / "checkpoint", tmp_path / "engine")
    flags = ["Hello", "--max-tokens", "4"]
    assert run(runtime, "run", engine, *flags, cwd=tmp_path) == mbuild("run", engine, *flags).stdout
    run(runtime, "triton", engine, "-o", "repository", cwd=tmp_path)
    assert (tmp_path / "repository/engine/config.pbtxt").is_file()


IMPORT_EVERYTHING = """
import importlib, json, pkgutil, mbuild, mbuild_runtime
missing = set()
for package in (mbuild, mbuild_runtime):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            if ".distributed." not in module.name:
                importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            missing.add(error.name)
from cuda.bindings import driver
print(json.dumps(sorted(missing)))
"""


def test_the_runtime_declares_all_that_it_imports(runtime, tmp_path):
    missing = run(runtime.with_name("python"), "-c", IMPORT_EVERYTHING, cwd=tmp_path)
    assert json.loads(missing) == ["triton_python_backend_utils"]  # tritonserver supplies this


def test_the_runtime_says_what_to_install(runtime, windowed_checkpoint, tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: owner/model\ntargets: cpu")
    for arguments in [
        ["compile", windowed_checkpoint, "-o", "engine"],
        *([command, "engine"] for command in ("inspect", "verify", "tune", "bench")),
        ["run", windowed_checkpoint, "5"],
        ["run", "owner/model", "5"],
        ["serve", "recipe.yaml"],
    ]:
        assert "install mbuild-engines" in failure(runtime, *arguments, cwd=tmp_path)
    sharded = compile_engine(windowed_checkpoint, tmp_path / "sharded", "--tp", 2)
    assert "pip install torch" in failure(runtime, "run", sharded, "5", cwd=tmp_path)
