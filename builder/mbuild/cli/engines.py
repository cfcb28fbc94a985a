"""Finds the engine that a command's argument stands for, and compiles it if that is needed."""

from pathlib import Path
from typing import Any

import click

from mbuild.cli.build_options import flag_of
from mbuild.config.build import CHECKPOINT_CONFIGS, BuildConfig, choices_of, holds_adapter
from mbuild.config.gguf import refuse_gguf
from mbuild.config.recipe import Recipe, is_recipe, read_recipe
from mbuild.utils.install import require_builder
from mbuild.utils.locks import exclusive_lock
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import Source, file_sha256, is_engine

_DEFAULTS = {"kv_dtype": "bf16", "tp": 1, "text_only": False}


def find_engine(model: str, build_flags: dict[str, Any], options: dict[str, Any]) -> Path:
    """Returns the engine of an engine folder, a recipe, a checkpoint folder or a hub name.

    `options` are the engine's options, whose device and executor decide which target is built.
    """
    folder = Path(model).expanduser()
    if build_flags and (is_recipe(model) or is_engine(folder)):
        advice = "change the recipe" if is_recipe(model) else "give the engine's checkpoint instead"
        raise click.UsageError(
            f"{', '.join(map(flag_of, build_flags))} can be used only with a hub name or a "
            f"checkpoint folder, and {model} is neither: {advice}"
        )
    if is_recipe(model):
        return engine_for(read_recipe(folder))
    refuse_gguf(model)
    if folder.is_file():
        raise MbuildError(f"{model} is a file: give the folder of an engine or a checkpoint")
    if folder.is_dir():
        has_config = any((folder / name).is_file() for name in CHECKPOINT_CONFIGS)
        if is_engine(folder) or not (has_config or holds_adapter(folder)):
            return folder  # opening it says what is wrong, if it is not an engine
        require_builder(f"{model} is a checkpoint, and compiling it")
    else:
        require_builder(f"there is no engine folder at {model}, and compiling a model on the hub")
    from mbuild.cache.engine_cache import cached_engine
    from mbuild.cache.host_target import host_target

    target = host_target(options.get("device"), options.get("executor"))
    return cached_engine(BuildConfig(model=model, **build_flags), target)


def engine_for(recipe: Recipe) -> Path:
    """Returns the recipe's engine folder, compiled if it is missing. It must match the recipe."""
    if not recipe.engine.exists():
        require_builder(f"there is no engine folder at {recipe.engine}, and compiling the recipe")
        # torchrun starts several processes at once, and only one of them may compile.
        with exclusive_lock(recipe.engine.with_name(f".{recipe.engine.name}.lock"), recipe.engine):
            if not recipe.engine.exists():
                from mbuild.compiler.compile import compile_checkpoint

                compile_checkpoint(recipe.build, recipe.engine)
    engine = EngineFolder(recipe.engine)
    source = engine.manifest.source
    advice = "pass that folder instead of the recipe, or replace it with `mbuild compile RECIPE`"
    template = recipe.build.chat_template
    if source.chat_template_sha256 != (file_sha256(template) if template else None):
        raise MbuildError(f"{recipe.engine} has another chat_template than the recipe: {advice}")
    built = _models_of(source, recipe.build) | choices_of(engine)
    for name, actual in built.items():
        wanted = getattr(recipe.build, name) or _DEFAULTS.get(name)
        if isinstance(wanted, str) and name in ("model", "draft", "lora"):
            wanted = _absolute(wanted)
        if actual != wanted:
            raise MbuildError(
                f"{recipe.engine} has {name} {actual}, where the recipe has {wanted}: {advice}"
            )
    return recipe.engine


def _models_of(source: Source, build: BuildConfig) -> dict[str, Any]:
    """Returns the engine's checkpoint and adapter, in the way that `build` would name them."""
    model, revision, name = source.model, source.requested_revision, None
    if (lora := source.lora) and not build.lora and _absolute(build.model) == lora.model != model:
        model, revision = lora.model, lora.requested_revision  # the adapter is given as the model
    elif lora:
        name = f"{lora.model}@{lora.requested_revision}" if lora.requested_revision else lora.model
    return {"model": model, "revision": revision, "lora": name}


def _absolute(model: str) -> str:
    """Leaves a hub name as it is. An adapter's file stands for its folder."""
    path = Path(model).expanduser()
    return str((path.parent if path.is_file() else path).resolve()) if path.exists() else model
