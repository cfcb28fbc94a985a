"""`mbuild compile`: load, trace, inject, build."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.locate import locate
from mbuild.checkpoints.tokenizer import copy_tokenizer
from mbuild.inject.plugins import inject_plugins
from mbuild.report import note, progress
from mbuild.staging import check_destination, staged
from mbuild.targets import gpu
from mbuild.targets.lowering import lower
from mbuild.trace import join, trace_parts
from mbuild.weights import write_weights
from mbuild_plugins import panels
from mbuild_runtime.executors import cpu
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.manifest import GRAPH, TARGETS, TOKENIZER, WEIGHTS, FileRecord, Manifest
from mbuild_runtime.folder.spec import DecoderSpec
from mbuild_runtime.folder.tensor_file import TensorFile

_TOOLS = ("mbuild-engines", "torch", "onnx", "onnxscript")


def compile_checkpoint(
    model: str,
    destination: Path,
    *,
    targets: Sequence[str],
    quantize: str | None,
    fp8_cache: bool,
    weights: bool,
) -> None:
    check_destination(destination)
    location = locate(model, weights=weights)
    checkpoint = Checkpoint(location, quantize)
    spec = replace(checkpoint.spec, kv_dtype="fp8" if fp8_cache else "bf16")
    note(f"reading the {location.layout.name} layout ({location.layout.config_file}) of {model}")

    with staged(destination) as folder:
        if weights:
            copy_tokenizer(location.folder, folder / TOKENIZER)
        note(f"tracing {len(spec.layers)} layers")
        graph = inject_plugins(join(trace_parts(spec)), spec)
        onnx.save(graph, folder / GRAPH)
        built = _build_targets(graph, spec, folder, targets)
        if weights:
            write_weights(checkpoint, folder / WEIGHTS)
        Manifest(
            spec=spec,
            source=checkpoint.source,
            tools={tool: version(tool) for tool in _TOOLS},
            weights_layout=panels.LAYOUT if weights else None,
            targets=built,
            files=_records(folder, known={}),
        ).write(folder)


def rebuild_targets(source: Path, destination: Path, targets: Sequence[str]) -> None:
    """From the engine folder alone. With no targets named, it rebuilds those that it has."""
    check_destination(destination)
    engine = EngineFolder(source)
    manifest = engine.manifest
    targets = targets or list(manifest.targets)
    kept = engine.durable_files()
    for target in manifest.targets.keys() - targets:
        kept += engine.target_files(target)

    with staged(destination) as folder:
        for name in kept:
            engine.check(name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(source / name, folder / name)
        built = _build_targets(onnx.load(folder / GRAPH), manifest.spec, folder, targets)
        files = _records(folder, known={name: manifest.files[name] for name in kept})
        replace(manifest, targets=manifest.targets | built, files=files).write(folder)


def _build_targets(
    graph: onnx.ModelProto, spec: DecoderSpec, folder: Path, targets: Sequence[str]
) -> dict[str, dict[str, Any]]:
    built: dict[str, dict[str, Any]] = {}
    for target in dict.fromkeys(targets):
        note(f"building for {target}")
        (files := folder / TARGETS / target).mkdir(parents=True)
        if target == cpu.TARGET:
            lower(graph.graph).write(files)
            built[target] = {"version": cpu.TARGET_VERSION}
        else:
            built[target] = gpu.build(graph, spec, files)
    return built


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source.resolve(), destination)
    except OSError:  # another file system
        shutil.copyfile(source, destination)


def _records(folder: Path, known: dict[str, FileRecord]) -> dict[str, FileRecord]:
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: known.get(name) or _record(paths[name]) for name in sorted(paths)}


def _record(path: Path) -> FileRecord:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file, progress("checksum", size) as bar:
        while block := file.read(2**22):
            digest.update(block)
            bar.update(len(block))
    header = TensorFile(path).header_sha256 if path.name == WEIGHTS else None
    return FileRecord(size, digest.hexdigest(), header)
