"""Finds the engine that a command's argument stands for, and compiles it if that is needed."""

from pathlib import Path
from typing import Any

import click

from mbuild.cli.build_options import flag_of
from mbuild.config.build import CHECKPOINT_CONFIGS, BuildConfig, choices_of
from mbuild.config.recipe import Recipe, is_recipe, read_recipe
from mbuild.utils.install import require_builder
from mbuild.utils.locks import exclusive_lock
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import file_sha256, is_engine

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
    if folder.is_file():
        raise MbuildError(f"{model} is a file: give the folder of an engine or a checkpoint")
    if folder.is_dir():
        if is_engine(folder) or not any((folder / name).is_file() for name in CHECKPOINT_CONFIGS):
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
    built = {"model": source.model, "revision": source.requested_revision, **choices_of(engine)}
    for name, actual in built.items():
        wanted = getattr(recipe.build, name) or _DEFAULTS.get(name)
        if (
            isinstance(wanted, str)
            and name in ("model", "draft")
            and Path(wanted).expanduser().is_dir()
        ):
            wanted = str(Path(wanted).expanduser().resolve())
        if actual != wanted:
            raise MbuildError(
                f"{recipe.engine} has {name} {actual}, where the recipe has {wanted}: {advice}"
            )
    return recipe.engine
