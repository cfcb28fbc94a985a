"""Finds an adapter's files, in a folder or on the hub, and reads its config and tensor headers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from mbuild.checkpoints import hub
from mbuild.checkpoints.layouts import NATIVE
from mbuild.checkpoints.locate import SMALL_FILES
from mbuild.config.build import MISTRAL_LORA, PEFT_CONFIG, PEFT_WEIGHTS
from mbuild.config.gguf import refuse_gguf
from mbuild.lora.settings import Settings, read_mistral_settings, read_peft_settings
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.manifest import LoraSource, file_sha256
from mbuild_runtime.format.tensor_file import StoredTensor, TensorFile

_PICKLE = "adapter_model.bin"


@dataclass(frozen=True)
class Adapter:
    source: LoraSource
    weights: Path
    settings: Settings
    tensors: dict[str, StoredTensor]

    @property
    def folder(self) -> Path:
        return self.weights.parent

    @property
    def is_peft(self) -> bool:
        return self.weights.name == PEFT_WEIGHTS


def open_adapter(name: str) -> Adapter:
    """`name` is an adapter's folder or one of its files, or a hub name with an optional @REV."""
    model, requested = hub.split_adapter_name(name)
    folder, commit = Path(model), None
    if hub.is_hub_name(model):
        folder = hub.download(model, requested, [*SMALL_FILES, PEFT_WEIGHTS, MISTRAL_LORA])
        commit = folder.name

    if (folder / PEFT_CONFIG).is_file():
        weights, settings = folder / PEFT_WEIGHTS, read_peft_settings(folder / PEFT_CONFIG)
    elif (weights := folder / MISTRAL_LORA).is_file():
        settings = read_mistral_settings(folder / NATIVE.config_file)
    if not weights.is_file():
        files = hub.list_files(model, commit) if commit else _files_below(folder)
        refuse_gguf(model, files, is_adapter=True)
        raise MbuildError(_what_is_missing(model, files))
    source = LoraSource(model, commit, requested, file_sha256(weights))
    return Adapter(source, weights, settings, TensorFile(weights).tensors)


def reopen_adapter(merged: LoraSource | None, moved_to: str | None) -> Adapter | None:
    """Opens the adapter that an engine's manifest records, and checks that it is the same."""
    if merged is None:
        if moved_to is not None:
            raise MbuildError("--lora names an adapter, but the engine was compiled without one")
        return None
    try:
        adapter = open_adapter(moved_to or merged.pinned_name)
    except MbuildError as error:
        raise MbuildError(f"{error}. Say where the adapter is with --lora") from None
    if adapter.source.sha256 != merged.sha256:
        raise MbuildError(f"{adapter.weights} is not the file that was merged into the engine")
    return adapter


def _files_below(folder: Path) -> list[str]:
    """Trainers save an adapter as deep as checkpoints/checkpoint_000100/consolidated."""
    paths = (path for depth in range(4) for path in folder.glob("*/" * depth + "*"))
    return sorted(str(path.relative_to(folder)) for path in paths)


def _what_is_missing(model: str, files: Collection[str]) -> str:
    if _PICKLE in files and PEFT_WEIGHTS not in files:
        return (
            f"{model} has its weights in {_PICKLE}, a pickle, which can run code when it is read. "
            f"Load the adapter with peft, whose save_pretrained writes {PEFT_WEIGHTS}"
        )
    for present, missing in ((PEFT_CONFIG, PEFT_WEIGHTS), (PEFT_WEIGHTS, PEFT_CONFIG)):
        if present in files:
            return f"the adapter {model} has {present}, but no {missing}"
    problem = f"{model} is not a LoRA adapter: it has no {PEFT_CONFIG} or {MISTRAL_LORA}"
    below = [
        str(path.parent) for path in map(Path, files) if path.name in (PEFT_CONFIG, MISTRAL_LORA)
    ]
    return f"{problem}. Give a subfolder that has, such as {below[-1]}" if below else problem
