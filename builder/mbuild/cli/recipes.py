"""Finds or compiles a recipe's engine, for `mbuild serve` and `mbuild bench`."""

import fcntl
from pathlib import Path

from mbuild.compiler.prebuilt import choices_of
from mbuild.config.recipe import Recipe
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder

_DEFAULTS = {"kv_dtype": "bf16", "tp": 1, "text_only": False}


def engine_for(recipe: Recipe) -> Path:
    """Returns the recipe's engine folder, compiled if it is missing. It must match the recipe."""
    recipe.engine.parent.mkdir(parents=True, exist_ok=True)
    # torchrun starts several processes at once, and only one of them may compile.
    with recipe.engine.with_name(f".{recipe.engine.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not recipe.engine.exists():
            from mbuild.compiler.compile import compile_checkpoint

            compile_checkpoint(recipe.build, recipe.engine)
    engine = EngineFolder(recipe.engine)
    for name, actual in {"model": engine.manifest.source.model, **choices_of(engine)}.items():
        wanted = getattr(recipe.build, name) or _DEFAULTS.get(name)
        if (
            isinstance(wanted, str)
            and name in ("model", "draft")
            and Path(wanted).expanduser().is_dir()
        ):
            wanted = str(Path(wanted).expanduser().resolve())
        if actual != wanted:
            raise MbuildError(
                f"{recipe.engine} has {name} {actual}, where the recipe has {wanted}: pass that "
                "folder instead of the recipe, or replace it with `mbuild compile RECIPE`"
            )
    return recipe.engine
