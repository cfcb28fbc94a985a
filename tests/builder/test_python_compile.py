"""`mbuild.compile`, `inspect --quantize`, and where progress bars show."""

import inspect
import os
import pty
import subprocess
import sys
import termios

import pytest

import mbuild
from mbuild.cli.build import compile_command
from mbuild_runtime import InputError
from mbuild_runtime.format.manifest import Manifest
from support import cli
from support.real_models import COMMITS, SMOLLM_135M


def test_its_keywords_are_the_commands_flags():
    flags = {flag.name for flag in compile_command.params}
    assert inspect.signature(mbuild.compile).parameters.keys() == flags


def test_it_writes_what_the_command_writes(windowed_checkpoint, windowed_engine, tmp_path):
    engine = mbuild.compile(str(windowed_checkpoint), str(tmp_path / "engine"), targets="CPU")
    assert engine == tmp_path / "engine"
    assert Manifest.read(engine) == Manifest.read(windowed_engine)
    assert mbuild.compile(engine, targets=["cpu"]) == engine
    with pytest.raises(InputError, match="to change more than its targets"):
        mbuild.compile(engine, quantize="fp8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["h1000"]}, "did you mean h100"),
        ({"targets": []}, "targets is empty"),
        ({"quantize": "int3"}, "quantize cannot be 'int3'"),
        ({"kv_dtype": 8}, "kv_dtype cannot be 8"),
        ({"tp": 0}, "tp must be an integer of at least 1"),
        ({"text_only": "no"}, "text_only must be true or false"),
        ({"output": None}, "the output folder is missing"),
    ],
)
def test_a_bad_argument_is_named(options, message, windowed_checkpoint, tmp_path):
    with pytest.raises(InputError, match=message):
        mbuild.compile(windowed_checkpoint, **{"output": tmp_path / "engine"} | options)
    assert not list(tmp_path.iterdir())


def test_importing_it_loads_no_framework():
    script = (
        "import sys, mbuild; assert 'numpy' not in sys.modules\n"
        "from mbuild import compile; assert not {'torch', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_inspect_shows_what_quantizing_would_build(windowed_checkpoint, windowed_engine, tmp_path):
    def rows(*arguments):
        lines = cli.mbuild("inspect", *arguments, "--target", "h100").stdout.splitlines()
        return [line for line in lines if line.startswith(("plugins", "weights", "fits"))]

    engine = mbuild.compile(windowed_checkpoint, tmp_path / "fp8", quantize="fp8", no_weights=True)
    assert rows(windowed_checkpoint, "--quantize", "fp8") == rows(engine) != rows(windowed_engine)
    assert rows(engine, "--quantize", "fp8") == rows(engine)
    assert "inspect its checkpoint" in cli.refusal("inspect", windowed_engine, "--quantize", "fp8")


BARS = f"""
import time
from mbuild.checkpoints import hub
from mbuild.utils.progress import progress

hub.download({SMOLLM_135M!r}, {COMMITS[SMOLLM_135M]!r}, ["config.json"])
with progress("ours", 2) as bar:
    time.sleep(0.2)
    bar.update()
"""


def test_progress_bars_show_only_on_a_terminal():
    command = [sys.executable, "-c", BARS]
    assert "%|" not in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal) as stderr:
        subprocess.run(command, check=True, stderr=stderr)
        text = shown.read(2**16).decode(errors="replace")
    assert "Fetching" in text
    assert "ours:  50%|" in text
