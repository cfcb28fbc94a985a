"""Checks that an engine which was built earlier is the one that a checkpoint needs."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from mbuild.config.build import BuildConfig, choices_of
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.spec import DecoderSpec

_NOT_IN_THE_GRAPH = ("eos_token_ids", "max_positions")


def completed_by(build: BuildConfig, prebuilt: EngineFolder) -> BuildConfig:
    """Fills in the unset options from the prebuilt engine. Those that are set must agree."""
    theirs = choices_of(prebuilt)
    if build.draft and theirs["draft"]:
        theirs["draft"] = build.draft  # a fine-tune of the prebuilt draft is allowed
    for name, value in theirs.items():
        if getattr(build, name) not in (None, value):
            flag = f"--{name.replace('_', '-')}"
            raise MbuildError(f"{flag} is {getattr(build, name)}, but {prebuilt.path} has {value}")
    if missing := set(build.targets or ()) - prebuilt.manifest.targets.keys():
        has = ", ".join(prebuilt.manifest.targets)
        raise MbuildError(
            f"{prebuilt.path} was built for {has}, not for {', '.join(sorted(missing))}"
        )
    return replace(build, targets=build.targets or tuple(prebuilt.manifest.targets), **theirs)


def check_same_graph(model: str, spec: DecoderSpec, engine: EngineFolder) -> None:
    on_gpus = list(engine.manifest.targets) != ["cpu"]  # the CPU never quantizes activations
    for path, ours, theirs in _differences("", asdict(spec), asdict(engine.spec)):
        if path not in _NOT_IN_THE_GRAPH and (on_gpus or path != "weight_only"):
            raise MbuildError(
                f"{model} is not the model that {engine.path} was built for: "
                f"{path} is {ours} in the checkpoint, and {theirs} in the engine"
            )


def _differences(path: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours:
            yield from _differences(f"{path}.{key}".lstrip("."), ours[key], theirs[key])
    elif path == "layers" and len(ours) != len(theirs):
        yield "the number of layers", len(ours), len(theirs)
    elif path == "layers":
        for n, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(f"layers[{n}]", *pair)
    elif ours != theirs:
        yield path, ours, theirs
