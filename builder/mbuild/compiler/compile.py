"""`mbuild compile`: reads a checkpoint, traces it, injects plugins and builds each target."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mbuild.checkpoints.generation_config import describe_defaults
from mbuild.checkpoints.tokenizer import copy_tokenizer
from mbuild.checkpoints.vocabulary import check_same_vocabulary
from mbuild.compiler.open_checkpoint import open_checkpoint, sampling_defaults_of
from mbuild.compiler.prebuilt import check_same_graph, completed_by
from mbuild.config.build import BuildConfig
from mbuild.graph.inject import inject_encoder_plugins, inject_plugins
from mbuild.graph.join import join
from mbuild.graph.shard import shard, weight_splits
from mbuild.graph.trace import trace_encoder_parts, trace_parts
from mbuild.lora.merged_checkpoint import MergedCheckpoint
from mbuild.lora.tokenizer import choose_tokenizer
from mbuild.output.weights import write_weights
from mbuild.targets import cpu, gpu
from mbuild.utils.progress import note, progress
from mbuild.utils.staging import check_destination, link_or_copy, staged
from mbuild_plugins import panels
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.cpu.executor import TARGET as CPU_TARGET
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import (
    DECODER,
    DRAFT,
    ENCODER,
    TARGETS,
    TOKENIZER,
    FileRecord,
    Manifest,
    Source,
    file_sha256,
)
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.format.tensor_file import TensorFile

_TOOLS = ("mbuild-engines", "torch", "onnx", "onnxscript")


def compile_checkpoint(build: BuildConfig, destination: Path) -> None:
    check_destination(destination)
    if build.chat_template and not build.chat_template.is_file():
        raise MbuildError(f"the chat template {build.chat_template} is not a file")
    prebuilt = EngineFolder(build.prebuilt) if build.prebuilt else None
    build = completed_by(build, prebuilt) if prebuilt else build
    # Both are opened and checked before either is written.
    model = _EngineWriter(build, prebuilt)
    draft = None
    if build.draft:
        alone = replace(build, model=build.draft, draft=None, tp=1, text_only=True)
        alone = replace(alone, revision=None, chat_template=None, lora=None)
        draft = _EngineWriter(alone, prebuilt.draft() if prebuilt else None, is_draft=True)
        check_same_vocabulary(model.checkpoint, draft.checkpoint)
    if sampling_defaults := sampling_defaults_of(model.checkpoint):
        note(f"requests will default to the checkpoint's {describe_defaults(sampling_defaults)}")
    with staged(destination) as folder:
        if build.weights:
            tokenizer, template = model.checkpoint.location.folder, build.chat_template
            if isinstance(model.checkpoint, MergedCheckpoint):
                adapter = model.checkpoint.adapter.folder
                tokenizer, template = choose_tokenizer(tokenizer, adapter, template)
            copy_tokenizer(tokenizer, folder / TOKENIZER, template)
        elif build.chat_template:
            note("an engine with no weights has no tokenizer, so the chat template is left out")
        model.write(folder, sampling_defaults)
        if draft:
            (folder / DRAFT).mkdir()
            draft.write(folder / DRAFT, sampling_defaults={})


class _EngineWriter:
    """Writes one engine folder, which is the model's or its draft's."""

    def __init__(
        self, build: BuildConfig, prebuilt: EngineFolder | None, *, is_draft: bool = False
    ) -> None:
        self._build, self._prebuilt = build, prebuilt
        self.checkpoint, self._spec = open_checkpoint(build, is_draft=is_draft)
        model = self.checkpoint.source.model
        if prebuilt:
            check_same_graph(model, self._spec, prebuilt)
        layout = self.checkpoint.location.layout
        note(f"reading the {layout.name} layout ({layout.config_file}) of {model}")
        if self.checkpoint.has_kv_scales and self._spec.kv_dtype == "fp8":
            note("the FP8 KV cache will use the checkpoint's key and value scales")
        elif self.checkpoint.has_kv_scales:
            note("the checkpoint has scales for an FP8 KV cache, which --kv-dtype fp8 would use")

    def write(self, folder: Path, sampling_defaults: dict[str, int | float]) -> None:
        spec, targets = self._spec, self._build.targets or [CPU_TARGET]
        if engine := self._prebuilt:
            built = {target: engine.manifest.targets[target] for target in targets}
            names = [name for name in engine.durable_files() if name.endswith(".onnx")]
            _copy_files(
                engine, names + [n for t in targets for n in engine.target_files(t)], folder
            )
        else:
            note(f"tracing {len(spec.layers)} layers")
            for name, graph in _plugin_graphs(spec).items():
                ir.save(graph, folder / f"{name}.onnx")
            built = _build_targets(spec, folder, targets)
        if self._build.weights:
            write_weights(self.checkpoint, spec, weight_splits(spec), folder)
        Manifest(
            spec=spec,
            source=self._source(),
            tools=engine.manifest.tools if engine else {tool: version(tool) for tool in _TOOLS},
            weights_layout=panels.LAYOUT if self._build.weights else None,
            targets=built,
            files=_records(folder, known={}),
            has_draft=self._build.draft is not None,
            sampling_defaults=sampling_defaults,
        ).write(folder)

    def _source(self) -> Source:
        template = self._build.chat_template
        return replace(
            self.checkpoint.source,
            chat_template=str(template.resolve()) if template else None,
            chat_template_sha256=file_sha256(template) if template else None,
        )


def rebuild_targets(source: Path, destination: Path, targets: Sequence[str]) -> None:
    """Builds targets from the engine folder alone. With none named, rebuilds those that it has."""
    check_destination(destination)
    engine = EngineFolder(source)
    with staged(destination) as folder:
        _rebuild(engine, folder, targets or list(engine.manifest.targets))


def _rebuild(engine: EngineFolder, folder: Path, targets: Sequence[str]) -> None:
    manifest, kept = engine.manifest, engine.durable_files()
    for target in manifest.targets.keys() - targets:
        kept += engine.target_files(target)
    _copy_files(engine, kept, folder)
    built = _build_targets(manifest.spec, folder, targets)
    files = _records(folder, known={name: manifest.files[name] for name in kept})
    replace(manifest, targets=manifest.targets | built, files=files).write(folder)
    if draft := engine.draft():
        _rebuild(draft, folder / DRAFT, targets)


def _copy_files(engine: EngineFolder, names: list[str], folder: Path) -> None:
    for name in names:
        engine.check(name)
        link_or_copy(engine.path / name, folder / name)


def _plugin_graphs(spec: DecoderSpec) -> dict[str, ir.Model]:
    graphs = {DECODER: inject_plugins(join(trace_parts(spec), DECODER), spec)}
    shard(graphs[DECODER].graph, spec)
    if spec.vision:
        standard = join(trace_encoder_parts(spec.vision, spec.hidden_size), ENCODER)
        graphs[ENCODER] = inject_encoder_plugins(standard, spec.vision)
    return graphs


def _build_targets(
    spec: DecoderSpec, folder: Path, targets: Sequence[str]
) -> dict[str, dict[str, Any]]:
    names = [DECODER, ENCODER] if spec.vision else [DECODER]
    graphs = {name: ir.load(folder / f"{name}.onnx") for name in names}
    built: dict[str, dict[str, Any]] = {}
    for target in dict.fromkeys(targets):
        note(f"building for {target}")
        (files := folder / TARGETS / target).mkdir(parents=True)
        build = cpu.build if target == CPU_TARGET else gpu.build
        built[target] = build(graphs, spec, files)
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
    header = TensorFile(path).header_sha256 if path.suffix == ".safetensors" else None
    return FileRecord(size, digest.hexdigest(), header)
