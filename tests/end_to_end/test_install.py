"""Installed outside the checkout, the package compiles and runs."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.cli import mbuild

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


def test_a_wheel_built_from_a_git_url(repository, windowed_checkpoint, windowed_engine, tmp_path):
    venv.create(tmp_path / "env")
    pip, command = [sys.executable, "-m", "pip"], tmp_path / "env/bin/mbuild"
    # Optimizing the kernels is most of a build's time, and changes no result.
    unoptimized = "--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    run(*pip, "wheel", "--no-deps", unoptimized, f"git+{repository.as_uri()}", cwd=tmp_path)
    run(*pip, "--python", "env", "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    # Dependencies are borrowed. The .pth files among them, with the editable install, are not read.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    script = "import mbuild, mbuild_runtime._core as core; print(mbuild.__file__, core.__file__)"
    files = run(tmp_path / "env/bin/python", "-c", script, cwd=tmp_path).split()
    assert all(Path(file).is_relative_to(packages) for file in files)
    run(command, "compile", windowed_checkpoint, "-o", "engine", cwd=tmp_path)
    flags = ["5 6", "--max-tokens", "8"]
    expected = mbuild("run", windowed_engine, *flags).stdout
    assert run(command, "run", "engine", *flags, cwd=tmp_path) == expected
