"""Finds a checkpoint's files, in a folder or on the hub, and picks one layout."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mbuild.checkpoints import hub
from mbuild.checkpoints.layouts import LAYOUTS, NATIVE, Layout
from mbuild.config.build import ADAPTER_FILES, PEFT_CONFIG
from mbuild.config.gguf import refuse_gguf
from mbuild.utils.progress import note
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.tensor_file import StoredTensor, TensorFile
from mbuild_runtime.utils.json_file import read_json_object

SMALL_FILES = [
    *(name for layout in LAYOUTS for name in (layout.config_file, layout.index_file)),
    "hf_quant_config.json",
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    PEFT_CONFIG,
    "generation_config.json",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model*",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


class AdapterAsModelError(MbuildError):
    """What was given as a checkpoint is a LoRA adapter."""


@dataclass(frozen=True)
class Location:
    """Where a checkpoint is, and which of its layouts is read."""

    model: str
    """A hub name or an absolute path."""
    revision: str | None
    folder: Path
    layout: Layout
    tensors: dict[str, StoredTensor] | None
    """The stored tensors by name, or None if the weights were not asked for."""


def locate(
    model: str, *, weights: bool, revision: str | None = None, only: Layout | None = None
) -> Location:
    refuse_gguf(model)
    folder = Path(model).expanduser()
    on_hub = hub.is_hub_name(model)
    if on_hub:
        folder = hub.download(model, revision, SMALL_FILES)
        revision = folder.name
    elif folder.is_dir():
        if revision is not None:
            raise MbuildError(f"{model} is a folder, and only a model on the hub has a revision")
        model = str(folder.resolve())
    elif folder.exists():
        raise MbuildError(f"{model} is a file: give the checkpoint's folder")
    else:
        raise MbuildError(f"there is no folder {model}, and it is not a hub name like owner/model")

    candidates = [only] if only else LAYOUTS
    layouts = [layout for layout in candidates if (folder / layout.config_file).is_file()]
    if not layouts or not weights or _has_adapter_config(folder):
        _refuse_other_kinds(model, revision, folder)
    if not layouts:
        configs = " or ".join(layout.config_file for layout in candidates)
        raise MbuildError(f"{model} is not a checkpoint: it has no {configs}")
    if not weights:
        names = hub.list_files(model, revision) if on_hub and len(layouts) > 1 else _files(folder)
        with_weights = [layout for layout in layouts if _weight_names(layout, names)]
        return Location(model, revision, folder, (with_weights or layouts)[0], None)

    if on_hub and not any(folder.glob("*.safetensors")):
        _refuse_other_kinds(model, revision, folder)
        note(f"downloading the weights of {model}")
    errors: list[str] = []
    for layout in layouts:
        if on_hub:
            _download_weights(model, revision, folder, layout)
        try:
            if tensors := _read_tensors(folder, layout):
                for problem in errors:
                    note(f"skipping the incomplete native layout: {problem}")
                return Location(model, revision, folder, layout, tensors)
        except MbuildError as error:
            errors.append(str(error))
    if not errors:
        _refuse_other_kinds(model, revision, folder)
        layouts[-1].read_config(folder / layouts[-1].config_file)  # it may name another format
    wanted = " or ".join(f"{layout.weights_stem}.safetensors" for layout in layouts)
    raise MbuildError(
        "; and ".join(errors) or f"{model} has no weights: it needs {wanted}, or shards"
    )


def _has_adapter_config(folder: Path) -> bool:
    params = folder / NATIVE.config_file
    return (folder / PEFT_CONFIG).is_file() or (
        params.is_file() and b'"lora"' in params.read_bytes()
    )


def _refuse_other_kinds(model: str, commit: str | None, folder: Path) -> None:
    """Raises if the model is GGUF files, or an adapter without a checkpoint's weights beside it."""
    names = _files(folder) if folder.is_dir() else []
    if commit:
        with suppress(hub.HubError):  # offline, the downloaded files must do
            names = hub.list_files(model, commit)
    if any(_weight_names(layout, names) for layout in LAYOUTS):
        return
    if any(name in names for name in ADAPTER_FILES):
        raise AdapterAsModelError(
            f"{model} is a LoRA adapter, and not a checkpoint. Only a main model can have an "
            "adapter, and only one: `mbuild compile BASE --lora ADAPTER`"
        )
    refuse_gguf(model, names)


def _files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def _weight_names(layout: Layout, names: Collection[str]) -> list[str]:
    pattern = re.compile(rf"{layout.weights_stem}([-.]\d+(-of-\d+)?)?\.safetensors")
    return [name for name in names if pattern.fullmatch(name)]


def _shards(folder: Path, layout: Layout) -> list[str]:
    present = _weight_names(layout, _files(folder))
    if (whole := f"{layout.weights_stem}.safetensors") in present:
        return [whole]  # saving over a sharded model can leave its old index behind
    if (index := folder / layout.index_file).is_file():
        weight_map = read_json_object(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise MbuildError(f"{index} has no weight_map")
        names = sorted(set(map(str, weight_map.values())))
        for name in names:
            if Path(name).name != name:
                raise MbuildError(f"{index} names {name}, which is outside its folder")
        return names
    if present and (found := re.search(r"(\d+)-of-(\d+)", present[0])):
        first = min(int(found[1]), 1)
        numbers = (f"{n:0{len(found[1])}}" for n in range(first, first + int(found[2])))
        return [present[0].replace(found[0], f"{number}-of-{found[2]}") for number in numbers]
    return present


def _read_tensors(folder: Path, layout: Layout) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for shard in _shards(folder, layout):
        if not (folder / shard).is_file():
            raise MbuildError(f"the shard {folder / shard} is missing")
        for name, tensor in TensorFile(folder / shard).tensors.items():
            if (first := tensors.setdefault(name, tensor)) is not tensor:
                raise MbuildError(f"{name} is stored twice, in {first.path} and {shard}")
    return tensors


def _download_weights(model: str, revision: str | None, folder: Path, layout: Layout) -> None:
    try:
        layout.read_config(folder / layout.config_file)  # refuse it before the long download
    except MbuildError:
        # A quantized copy often keeps its original's params.json, with no weights to go with it.
        if _weight_names(layout, hub.list_files(model, revision)):
            raise
    else:
        hub.download(model, revision, [f"{layout.weights_stem}*.safetensors"])
