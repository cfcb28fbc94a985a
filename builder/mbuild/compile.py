"""`mbuild compile`: load, trace, inject, build."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from mbuild.checkpoints.checkpoint import Checkpoint
from mbuild.checkpoints.locate import locate
from mbuild.checkpoints.tokenizer import copy_tokenizer
from mbuild.inject.plugins import inject_encoder_plugins, inject_plugins
from mbuild.report import note, progress
from mbuild.staging import check_destination, link_or_copy, staged
from mbuild.targets import gpu
from mbuild.targets.lowering import lower
from mbuild.trace import join, trace_encoder_parts, trace_parts
from mbuild.weights import write_weights
from mbuild_plugins import panels
from mbuild_runtime.executors import cpu
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.manifest import (
    DECODER,
    ENCODER,
    TARGETS,
    TOKENIZER,
    WEIGHTS,
    FileRecord,
    Manifest,
)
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
    text_only: bool,
) -> None:
    check_destination(destination)
    location = locate(model, weights=weights)
    checkpoint = Checkpoint(location, quantize, text_only)
    spec = replace(checkpoint.spec, kv_dtype="fp8" if fp8_cache else "bf16")
    note(f"reading the {location.layout.name} layout ({location.layout.config_file}) of {model}")

    with staged(destination) as folder:
        if weights:
            copy_tokenizer(location.folder, folder / TOKENIZER)
        note(f"tracing {len(spec.layers)} layers")
        for name, graph in plugin_graphs(spec).items():
            onnx.save(graph, folder / f"{name}.onnx")
        built = _build_targets(spec, folder, targets)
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
            link_or_copy(source / name, folder / name)
        built = _build_targets(manifest.spec, folder, targets)
        files = _records(folder, known={name: manifest.files[name] for name in kept})
        replace(manifest, targets=manifest.targets | built, files=files).write(folder)


def plugin_graphs(spec: DecoderSpec) -> dict[str, onnx.ModelProto]:
    graphs = {DECODER: inject_plugins(join(trace_parts(spec), DECODER), spec)}
    if spec.vision:
        standard = join(trace_encoder_parts(spec.vision, spec.hidden_size), ENCODER)
        graphs[ENCODER] = inject_encoder_plugins(standard, spec.vision)
    return graphs


def _build_targets(
    spec: DecoderSpec, folder: Path, targets: Sequence[str]
) -> dict[str, dict[str, Any]]:
    names = [DECODER, ENCODER] if spec.vision else [DECODER]
    graphs = {name: onnx.load(folder / f"{name}.onnx") for name in names}
    built: dict[str, dict[str, Any]] = {}
    for target in dict.fromkeys(targets):
        note(f"building for {target}")
        (files := folder / TARGETS / target).mkdir(parents=True)
        if target == cpu.TARGET:
            for name, graph in graphs.items():
                lower(graph.graph).write(files, name)
            built[target] = {"version": cpu.TARGET_VERSION}
        else:
            built[target] = gpu.build(graphs, spec, files)
    return built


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
