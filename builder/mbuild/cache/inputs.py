"""Describes what an engine is compiled from, so that a later start can tell whether it changed."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import mbuild_plugins
from mbuild.checkpoints import hub
from mbuild.config.build import BuildConfig
from mbuild.utils.install import PACKAGE
from mbuild.utils.tool_environment import digest
from mbuild_runtime.format.manifest import file_sha256

CHECKPOINT, DRAFT, ADAPTER = "the checkpoint", "the draft", "the adapter"
# Training often writes logs and optimizer states beside these files, and those change no engine.
_CHECKPOINT_FILES = (
    "*.safetensors",
    "*.json",
    "tokenizer.model*",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_COMPILER_FOLDERS = ("checkpoints", "compiler", "graph", "lora", "models", "output", "targets")


def current_inputs(build: BuildConfig) -> tuple[dict[str, str], list[hub.HubError]]:
    """Returns a fingerprint of each input by its name, and errors for those the hub left out."""
    models = {CHECKPOINT: (build.model, build.revision)}
    if build.draft:
        models[DRAFT] = build.draft, None
    if build.lora:
        models[ADAPTER] = hub.split_adapter_name(build.lora)
    inputs, errors = model_fingerprints(models)
    inputs["mbuild"] = _compiler_fingerprint()
    if build.chat_template:
        inputs["the chat template"] = file_sha256(build.chat_template)
    return inputs, errors


def model_fingerprints(
    models: Mapping[str, tuple[str, str | None]],
) -> tuple[dict[str, str], list[hub.HubError]]:
    """Each of `models` is a folder or a hub name, with its revision."""
    inputs, errors = {}, []
    for name, (model, revision) in models.items():
        if not hub.is_hub_name(model):
            inputs[name] = _folder_fingerprint(Path(model))
        else:
            try:
                inputs[name] = hub.current_commit(model, revision)
            except hub.HubError as error:
                errors.append(error)
    return inputs, errors


def _folder_fingerprint(folder: Path) -> str:
    """Reads no weights. The change time catches a copy that keeps a file's size and mtime."""
    paths = sorted(p for pattern in _CHECKPOINT_FILES for p in folder.glob(pattern) if p.exists())
    stats = ((path.name, path.stat()) for path in paths)
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


def _compiler_fingerprint() -> str:
    """Hashes the source, since every install from git between two releases has one version."""
    sources = [path for name in _COMPILER_FOLDERS for path in (PACKAGE / name).rglob("*.py")]
    plugins = Path(mbuild_plugins.__file__).parent
    sources += [*plugins.glob("*.py"), *plugins.glob("weight_formats/*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
