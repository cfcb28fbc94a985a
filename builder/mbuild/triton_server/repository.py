"""Writes a Triton model: the folder REPOSITORY/NAME, with config.pbtxt, 1/model.py and 1/engine."""

import re
from collections.abc import Mapping
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from mbuild.utils.staging import link_or_copy, staged
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.triton.tensors import DIMENSIONS, INPUTS, OUTPUTS

_CONFIG = "config.pbtxt"
_MARK = "# Written by `mbuild triton`."
_MODEL = "from mbuild_runtime.triton.model import TritonPythonModel  # noqa: F401\n"


def write_model(engine: Path, repository: Path, name: str, options: Mapping[str, object]) -> Path:
    """Writes one model and returns its folder. The repository's other models are not touched."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}", name):
        raise InputError(f"{name!r} cannot name a model: --name takes letters, digits and _.-")
    folder, destination = EngineFolder(engine), repository / name
    folder.weights()  # raises if the weights are missing or damaged
    if destination.resolve().is_relative_to(engine.resolve()):
        raise InputError(f"{destination} would be inside the engine: choose another -o")
    _check_destination(destination)
    with staged(destination, _check_destination) as model:
        for file in folder.all_files():
            link_or_copy(engine / file, model / "1/engine" / file)
        (model / "1/model.py").write_text(_MODEL)
        (model / _CONFIG).write_text(_config(options))
    return destination


def _check_destination(model: Path) -> None:
    if not model.exists():
        return
    ours = (model / _CONFIG).is_file() and _MARK.encode() in (model / _CONFIG).read_bytes()
    if not ours or {path.name for path in model.iterdir()} - {_CONFIG, "1"}:
        raise MbuildError(
            f"{model} holds files that `mbuild triton` did not write, so it will not be replaced: "
            "choose another -o or --name"
        )


def _config(options: Mapping[str, object]) -> str:
    lines = [
        _MARK,
        'backend: "python"',
        "max_batch_size: 0  # the engine batches",
        "model_transaction_policy { decoupled: true }",
        "instance_group { count: 1 kind: KIND_MODEL }  # the engine chooses its device",
    ]
    for name, kind in INPUTS.items():
        dims = DIMENSIONS.get(name, [1])
        lines.append(
            f'input {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} optional: true }}'
        )
    for name, kind in OUTPUTS.items():
        lines.append(f'output {{ name: "{name}" data_type: TYPE_{kind} dims: {DIMENSIONS[name]} }}')
    for name, value in options.items():
        text = CEscape(str(value).encode(), as_utf8=False)
        lines.append(f'parameters {{ key: "{name}" value {{ string_value: "{text}" }} }}')
    return "\n".join(lines) + "\n"
