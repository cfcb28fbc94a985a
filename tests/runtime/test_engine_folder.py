"""A damaged or newer folder gets a message with the command that rebuilds it."""

import shlex
import shutil
from dataclasses import replace

import pytest

from mbuild_runtime import Engine, MbuildError
from mbuild_runtime.format.manifest import Manifest
from support.cli import mbuild, refusal
from support.layouts import edit_json

FILES = ["manifest.json", "decoder.onnx", "weights.safetensors", "targets/cpu/decoder.json"]
DAMAGE = {
    "removed": lambda path: path.unlink(),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"layers", b"levels", 1)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_damage_is_named(engine_copy, name, damage):
    DAMAGE[damage](engine_copy / name)
    with pytest.raises(MbuildError, match=f"{name}.*`mbuild compile"):
        Engine(engine_copy)


def test_a_newer_format_is_named(engine_copy):
    edit_json(engine_copy / "manifest.json", format_version=99)
    with pytest.raises(MbuildError, match=r"engine format 99.*upgrade mbuild"):
        Engine(engine_copy)


def test_the_advised_command_rebuilds_a_target_with_no_checkpoint(engine_copy, tmp_path):
    before = mbuild("run", engine_copy, "5 6", "--max-tokens", 8).stdout
    manifest = Manifest.read(engine_copy)
    gone = replace(manifest.source, model=str(tmp_path / "gone"))
    replace(manifest, source=gone, targets={"cpu": {"version": 0}}).write(engine_copy)
    shutil.rmtree(engine_copy / "targets")

    message = refusal("run", engine_copy, "5 6")
    assert "are version 0" in message
    mbuild(*shlex.split(message.split("`")[1])[1:])
    assert mbuild("run", engine_copy, "5 6", "--max-tokens", 8).stdout == before
