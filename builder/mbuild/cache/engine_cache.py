"""Keeps one engine for each model and set of build flags, and replaces it when it is stale."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mbuild.cache.inputs import ADAPTER, CHECKPOINT, DRAFT, current_inputs, model_fingerprints
from mbuild.checkpoints import hub
from mbuild.config.build import BuildConfig
from mbuild.utils.locks import exclusive_lock
from mbuild.utils.progress import note
from mbuild.utils.tool_environment import digest
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.cpu import executor as cpu
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.launches import GPU_TARGET_VERSION, kernel_fingerprint
from mbuild_runtime.format.manifest import Manifest, Source, is_engine
from mbuild_runtime.utils.host import cache_folder
from mbuild_runtime.utils.json_file import read_json_object

_BASE = "the adapter's base"


def cached_engine(build: BuildConfig, target: str) -> Path:
    """Returns an engine of `build` that has `target`, and compiles only what the cache lacks."""
    entry = _CacheEntry(_canonical(build), target)
    # An engine that is up to date needs no lock, so a read-only cache can serve it.
    if entry.reason_to_compile() or not entry.has_target():
        entry.update()
    else:
        note(f"using the cached engine {entry.engine}")
    return entry.engine


class _CacheEntry:
    """A folder of the cache. It holds an engine, the fingerprints of its inputs, and a lock."""

    def __init__(self, build: BuildConfig, target: str) -> None:
        self._build, self._target = build, target
        name = Path(build.model).name[:100]
        key = digest((build, build.lora) if build.lora else build)
        self._folder = cache_folder() / "engines" / f"{name}-{key}"
        self.engine = self._folder / name  # a server names its model after this folder
        self._record = self._folder / ".inputs.json"
        # These are read before compiling, so a file that changes meanwhile is compiled again.
        self._inputs, hub_errors = current_inputs(build)
        with suppress(MbuildError):  # the engine may be missing or damaged
            inputs, errors = model_fingerprints(self._found_base(Manifest.read(self.engine).source))
            self._inputs, hub_errors = self._inputs | inputs, hub_errors + errors
        for error in hub_errors:
            if not (self.engine.exists() or hub.is_downloaded(error.model, error.revision)):
                raise error
            note(f"cannot check {error.model} for a new revision: {error.cause}")

    def _found_base(self, source: Source) -> dict[str, tuple[str, str | None]]:
        """If an adapter was given as the model, only its engine says which base was found."""
        found = source.lora and not self._build.lora
        return {_BASE: (source.model, source.requested_revision)} if found else {}

    def reason_to_compile(self) -> str | None:
        if not self.engine.exists():
            return "it is not in the cache"
        try:
            recorded = read_json_object(self._record)
            if changed := [name for name, now in self._inputs.items() if recorded.get(name) != now]:
                return f"{' and '.join(changed)} changed"
            EngineFolder(self.engine).draft()
        except (MbuildError, OSError):
            return "its cached engine is damaged"
        return None

    def has_target(self) -> bool:
        on_cpu = self._target == cpu.TARGET
        try:
            engine = EngineFolder(self.engine)
            for each in filter(None, [engine, engine.draft()]):
                each.target(self._target, cpu.TARGET_VERSION if on_cpu else GPU_TARGET_VERSION)
        except MbuildError:
            return False
        return on_cpu or engine.manifest.targets[self._target]["kernels"] == kernel_fingerprint()

    def update(self) -> None:
        with exclusive_lock(self._folder / ".lock", self.engine):
            if reason := self.reason_to_compile():
                note(f"compiling {self._build.model} into {self.engine}, since {reason}")
                self._compile()
            elif not self.has_target():
                note(f"building the {self._target} target of the cached engine {self.engine}")
                from mbuild.compiler.compile import rebuild_targets

                rebuild_targets(self.engine, self.engine, [self._target])
            else:
                note(f"using the cached engine {self.engine}")

    def _compile(self) -> None:
        from mbuild.compiler.compile import compile_checkpoint

        if self.engine.exists() and not is_engine(self.engine):
            shutil.rmtree(self.engine)  # a compile replaces only a folder that has a manifest
        compile_checkpoint(replace(self._build, targets=(self._target,)), self.engine)
        engine = EngineFolder(self.engine)
        source, draft = engine.manifest.source, engine.draft()
        read = {CHECKPOINT: source, ADAPTER: source.lora, DRAFT: draft and draft.manifest.source}
        if self._found_base(source):
            read |= {_BASE: source, CHECKPOINT: read.pop(ADAPTER)}
            self._inputs |= model_fingerprints({_BASE: (source.model, source.revision)})[0]
        # The hub may have been out of reach or have moved on, so record the commits that were read.
        for name, each in read.items():
            if each and each.revision:
                self._inputs[name] = each.revision
        self._record.write_text(json.dumps(self._inputs, indent=1))


def _canonical(build: BuildConfig) -> BuildConfig:
    """Gives every spelling of a path or of a default one form, and so one entry in the cache."""
    if build.chat_template and not build.chat_template.is_file():
        raise MbuildError(f"the chat template {build.chat_template} is not a file")
    return replace(
        build,
        model=_hub_name_or_folder(build.model),
        draft=build.draft and _hub_name_or_folder(build.draft),
        lora=build.lora and "@".join(filter(None, hub.split_adapter_name(build.lora))),
        chat_template=build.chat_template and build.chat_template.resolve(),
        kv_dtype=build.kv_dtype or "bf16",
        tp=build.tp or 1,
    )


def _hub_name_or_folder(model: str) -> str:
    if hub.is_hub_name(model):
        return model
    if not (folder := Path(model).expanduser()).is_dir():
        raise MbuildError(f"there is no folder {model}, and it is not a hub name like owner/model")
    return str(folder.resolve())
