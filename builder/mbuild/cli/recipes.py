"""Finds or compiles a recipe's engine, for `mbuild serve` and `mbuild bench`."""

import fcntl
from pathlib import Path

from mbuild.compiler.prebuilt import choices_of
from mbuild.config.recipe import Recipe
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import file_sha256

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
